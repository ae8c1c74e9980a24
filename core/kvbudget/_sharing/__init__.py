"""Several processes on one device, and several ranks of one instance."""
