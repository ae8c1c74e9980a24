"""Stand-ins for the vendors' drivers, over which their real torch allocators run."""
