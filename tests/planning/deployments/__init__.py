"""Deployments on which `plan` is held to vLLM's start-up, as tools/refresh_dry_runs.py ran it."""
