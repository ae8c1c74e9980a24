"""vLLM's choice of attention kernels, which decides the block size and a workspace."""
