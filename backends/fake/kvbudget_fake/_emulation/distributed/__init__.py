"""Process groups whose tensors are on emulated cards."""
