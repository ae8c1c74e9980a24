"""``torch.compile`` on emulated tensors."""
