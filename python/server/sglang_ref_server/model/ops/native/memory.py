"""Memory for the kernels."""

import contextlib
import mmap
import weakref
from functools import partial

import torch
from torch import Tensor

from ....memory import require_room

_HUGE_PAGE_BYTES = 2 << 20
_SLAB_BYTES = 64 << 20
_CACHE_LINE_BYTES = 64


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    assert tensor.dtype is dtype and tensor.is_contiguous()
    return tensor.data_ptr()


def strided(tensor: Tensor) -> tuple[int, ...]:
    """Return the fields of Strided in kernels.h."""
    *strides, last = tensor.stride()
    assert tensor.dtype is torch.float32 and last == 1
    return tensor.data_ptr(), *strides


def reserve(size: int, *, huge_pages: bool) -> Tensor:
    """Return zeroed bytes that take memory only once they are touched."""
    return _reserve(size, huge_pages)[1]


def _reserve(size: int, huge_pages: bool) -> tuple[mmap.mmap, Tensor]:
    padding = _HUGE_PAGE_BYTES if huge_pages else 0
    region = mmap.mmap(-1, size + padding, flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not always.
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % (padding or 1)
    return region, whole[start : start + size]


class Arena:
    """Lays weights end to end on huge pages, since a step streams through all of them.

    A part is never used twice. Its memory goes back when its tensor is dropped.
    """

    def __init__(self) -> None:
        self._region, self._rest = _reserve(1, False)

    def take(self, size: int) -> Tensor:
        if size >= len(self._rest):
            require_room(slab := max(size + _CACHE_LINE_BYTES, _SLAB_BYTES))
            self._region, self._rest = _reserve(slab, True)
        taken, start = self._rest[:size], int(self._rest.storage_offset())
        self._rest = self._rest[size + -size % _CACHE_LINE_BYTES :]
        first, end = start + -start % mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
        if first < end:
            give_back = partial(self._region.madvise, mmap.MADV_DONTNEED, first, end - first)
            weakref.finalize(taken, give_back).atexit = False
        return taken
