"""Finding backends, and opening their devices."""
