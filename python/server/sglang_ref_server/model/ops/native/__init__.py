"""The ops in C, for CPUs. Importing this raises ImportError if the extension was not built."""

from .ops import NativeOps, instruction_sets

__all__ = ["NativeOps", "instruction_sets"]
