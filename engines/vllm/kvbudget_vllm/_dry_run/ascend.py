def prepare(host):
    pass
