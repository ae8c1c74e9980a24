"""How vLLM's paged cache turns bytes into blocks and requests."""
