"""Memory for the kernels."""

import contextlib
import mmap

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 64 << 20
_CACHE_LINE_BYTES = 64


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    assert tensor.dtype is dtype and tensor.is_contiguous()
    return tensor.data_ptr()


def reserve(size: int, *, huge_pages: bool) -> Tensor:
    """Zeroed bytes that take memory only once they are touched."""
    padding = _HUGE_PAGE_BYTES if huge_pages else 0
    region = mmap.mmap(-1, size + padding, flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not always.
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % (padding or 1)
    return whole[start : start + size]


class Arena:
    """Lays weights end to end on huge pages, since a step streams through all of them."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            self._rest = reserve(max(size, _SLAB_BYTES), huge_pages=True)
        taken = self._rest[:size]
        self._rest = self._rest[size + -size % _CACHE_LINE_BYTES :]
        return taken
