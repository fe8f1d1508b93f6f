"""The kernels' threads, the memory for their results, and the capture of their calls."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _kernels


class Turn:
    """A matrix's place in the order of products."""

    successor: Callable[[], Any] = staticmethod(lambda: None)  # It is a weak reference once known.


class Machine:
    """Owns a pool of kernel threads for one instruction set. One thread at a time may use it.

    While a graph is captured, results go into blocks that the machine never frees, so the addresses
    in the graph stay valid. A block is reused once its tensor has been dropped.
    """

    def __init__(self, instructions: str, threads: int) -> None:
        self.handle = _kernels.new_machine(instructions, threads)
        self.panel_outputs = _kernels.instruction_sets()[instructions]
        self.last_turn = Turn()
        # Every graph writes to the same few blocks, which therefore stay in the CPU's caches.
        self._blocks: dict[int, list[Tensor]] = {}
        # During a capture, this maps a block's address to the tensor that uses it.
        self._users: dict[int, weakref.ref[Tensor]] | None = None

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
        """Run work that uses only kernels. Return its result, and a function that refills it."""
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
