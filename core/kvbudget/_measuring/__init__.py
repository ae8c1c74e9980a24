"""Everything that reads a device."""
