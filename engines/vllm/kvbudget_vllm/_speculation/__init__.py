"""Speculative decoding: the draft's weights and cache, and what verifying its tokens takes."""
