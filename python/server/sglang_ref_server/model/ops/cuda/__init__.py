"""The CUDA back end: Triton kernels, with the matrix products left to cuBLAS."""

from .ops import TritonOps

__all__ = ["TritonOps"]
