"""PyTorch's caching allocator, rule for rule, with torch_npu's variations."""
