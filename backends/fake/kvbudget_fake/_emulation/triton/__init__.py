"""Triton's kernels, which are neither compiled nor run."""
