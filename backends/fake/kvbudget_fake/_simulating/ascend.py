def install(simulation):
    pass
