"""A deterministic fake accelerator."""
