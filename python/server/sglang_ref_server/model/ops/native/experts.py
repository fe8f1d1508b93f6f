"""One layer's experts as a single call of the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..interface import Expert
from . import _kernels
from .machine import Machine
from .memory import address

# These are the fields of Matrix in kernels.h: its address, type, outputs and inputs.
Matrix = tuple[int, ...]


class NativeExperts:
    """The `Experts` on the C kernels. Its table has the addresses of the experts' matrices."""

    def __init__(
        self,
        machine: Machine,
        experts: Sequence[Expert],
        matrices: Sequence[tuple[Matrix, Matrix]],
    ) -> None:
        self._machine, self._kept_alive, self._count = machine, experts, len(matrices)
        self._width, self._inner = matrices[0][1][2:]
        shapes = {(gate_up[2:], down[2:]) for gate_up, down in matrices}
        assert shapes == {((2 * self._inner, self._width), (self._width, self._inner))}
        table = b"".join(_kernels.describe_expert(*pair) for pair in matrices)
        self._table = torch.frombuffer(bytearray(table), dtype=torch.uint8)

    def __call__(
        self, x: Tensor, logits: Tensor, top_k: int, renormalises: bool, add_to: Tensor
    ) -> Tensor:
        rows, floats = len(x), self._machine.floats
        assert x.shape == add_to.shape == (rows, self._width)
        assert logits.shape == (rows, self._count) and 0 < top_k <= self._count
        chosen, shares = floats(rows, 2 * top_k), floats(rows, top_k)  # An id takes two floats.
        work = floats(rows, self._width + 2 * self._inner)
        arrays = map(address, (x, logits, add_to, chosen, shares, work))
        sizes = (rows, self._count, top_k)
        _kernels.mix_experts(
            self._machine.handle, self._table.data_ptr(), *arrays, *sizes, renormalises
        )
        return chosen.view(torch.int64)
