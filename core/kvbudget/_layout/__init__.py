"""How a paged KV cache turns bytes into blocks and requests. Pure functions of integers."""
