"""Deployments on which `plan` is held to vLLM's own start-up. tools/refresh_dry_runs.py runs them."""
