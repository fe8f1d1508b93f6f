"""The kernels' threads, the memory for their results, and recordings of their calls."""

import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from . import _kernels


class Machine:
    def __init__(self, instructions: str, threads: int) -> None:
        self.handle = _kernels.new_machine(instructions, threads)
        # Every recording writes to the same few blocks, which therefore stay in the CPU's caches.
        self._blocks: dict[int, list[Tensor]] = {}
        self._users: dict[int, weakref.ref[Tensor]] | None = None  # By address, if recording.

    def floats(self, *shape: int) -> Tensor:
        if self._users is None:
            return torch.empty(*shape, dtype=torch.float32)
        size = math.prod(shape)
        blocks = self._blocks.setdefault(size.bit_length(), [])
        for block in blocks:
            user = self._users.get(block.data_ptr())
            if user is None or user() is None:
                break
        else:
            blocks.append(block := torch.empty(1 << size.bit_length(), dtype=torch.float32))
        result = block[:size].view(shape)
        self._users[block.data_ptr()] = weakref.ref(result)
        return result

    def capture(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        """Run work that computes only with kernels. Returns its result, and what refills that."""
        calls: list[bytes] = []
        self._users = {}
        _kernels.record(self.handle, calls)
        try:
            result = work()
        finally:
            _kernels.record(self.handle, None)
            self._users = None
        program = b"".join(calls)
        return result, lambda: _kernels.replay(self.handle, program)
