"""Puts the C kernels under a transformers model on a CPU."""
