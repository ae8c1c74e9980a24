def nested(device):
    s=device.allocator_stats()
    return {"allocated_bytes":{"all":{"current":s.allocated_bytes,"peak":s.peak_allocated_bytes}},"reserved_bytes":{"all":{"current":s.reserved_bytes,"peak":s.peak_reserved_bytes}}}
