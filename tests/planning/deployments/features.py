"""Deployments that use vLLM's features."""

FEATURES = []
