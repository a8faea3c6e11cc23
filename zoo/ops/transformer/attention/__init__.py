"""Attention: the flash kernels for training, and the paged ones for a KV cache."""
