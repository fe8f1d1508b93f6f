"""Hands tensors to the kernels. Every size that they rely on is checked here."""

import math
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ....engine.request import Sampling
from .. import q8
from ..interface import Embedding, Expert, Experts, KvCache, KvShape, Linear, Prelude, RmsNorm
from . import _kernels
from .attention import NativeKvCache
from .experts import NativeExperts
from .machine import Machine, Turn
from .memory import Arena, address, strided

# The order is that of WeightType in kernels.h. Bytes are the blocks of Q8_0.
_WEIGHT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8)
# These are the kinds of Prelude in kernels.h.
_RMS_NORM, _GATES = 1, {"silu": 2, "gelu": 3}


def instruction_sets() -> list[str]:
    """List the instruction sets that this CPU runs, best first."""
    return list(_kernels.instruction_sets())


class PackedMatrix:
    """A matrix in the kernels' panel layout. It serves as a linear layer, an embedding, or both."""

    def __init__(
        self, machine: Machine, weight: Tensor, bias: Tensor | None, panels: Tensor
    ) -> None:
        self._machine, self._bias, self._panels = machine, bias, panels
        self._outputs, self._inputs = shape = q8.matrix_shape(weight)
        self._is_q8 = q8.is_packed(weight)
        assert bias is None or bias.shape == (self._outputs,)
        self._bias_address = 0 if bias is None else address(bias)
        self._matrix = (panels.data_ptr(), _WEIGHT_TYPES.index(weight.dtype), *shape)
        _kernels.pack(machine.handle, self._matrix, address(weight, weight.dtype))
        self._turn, self._reference = Turn(), weakref.ref(self)
        weakref.finalize(self, _kernels.stop_reading, machine.handle)

    def __call__(
        self, x: Tensor, add_to: Tensor | None = None, before: Prelude | None = None
    ) -> Tensor:
        rows, inputs = x.shape
        prelude = (0, 0.0, 0)
        if isinstance(before, RmsNorm):
            assert before.weight.shape == (inputs,)
            prelude = (_RMS_NORM, before.eps, address(before.weight))
        elif before is not None:
            assert inputs % 2 == 0
            prelude, inputs = (_GATES[before], 0.0, 0), inputs // 2
        accumulate = add_to is not None
        out = self._machine.floats(rows, self._outputs) if add_to is None else add_to
        assert inputs == self._inputs and out.shape == (rows, self._outputs)
        _kernels.linear(
            self._machine.handle,
            self._matrix,
            self._bias_address,
            address(x),
            address(out),
            rows,
            accumulate,
            prelude,
        )
        return out

    def apply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply the last dimension of `x`, and add a bias that the caller keeps.

        While the caller goes on in Python, idle threads read the matrix that came next last time.
        """
        *others, inputs = x.shape
        assert inputs == self._inputs and (bias is None or bias.shape == (self._outputs,))
        machine, rows, no_prelude = self._machine, math.prod(others), (0, 0.0, 0)
        out = machine.floats(*others, self._outputs)
        arrays = 0 if bias is None else address(bias), address(x), out.data_ptr()
        _kernels.linear(machine.handle, self._matrix, *arrays, rows, False, no_prelude)
        machine.last_turn.successor, machine.last_turn = self._reference, self._turn
        if (successor := self._turn.successor()) is not None:
            _kernels.expect(machine.handle, successor._matrix, rows)
        return out

    def lookup(self, token_ids: Tensor) -> Tensor:
        ids = token_ids.tolist()
        assert min(ids) >= 0 and max(ids) < self._outputs
        out = self._machine.floats(len(ids), self._inputs)
        source = address(token_ids, torch.int32)
        _kernels.lookup(self._machine.handle, self._matrix, source, address(out), len(ids))
        return out

    def matrix(self) -> Tensor:
        return self.lookup(torch.arange(self._outputs, dtype=torch.int32))

    def fields(self) -> tuple[int, ...]:
        """Return the kernels' Matrix, for an op that takes no bias."""
        assert self._bias is None
        return self._matrix

    def blocks(self) -> Tensor | None:
        if not self._is_q8:
            return None
        columns, count = self._machine.panel_outputs, self._inputs // q8.BLOCK_INPUTS
        lines = self._panels.view(-1, count, q8.BLOCK_BYTES, columns)
        scales = lines[:, :, : q8.SCALE_BYTES].view(-1, count, columns, q8.SCALE_BYTES)
        values = lines[:, :, q8.SCALE_BYTES :].transpose(2, 3)
        by_output = torch.cat([scales.transpose(1, 2), values.transpose(1, 2)], dim=3)
        return by_output.flatten(0, 1)[: self._outputs]

    def as_linear(self) -> Linear:
        return self


class NativeOps:
    """The `Ops` on the C kernels. One thread at a time may use it."""

    device = torch.device("cpu")
    dtype = torch.float32
    keeps_q8 = True

    def __init__(self, instructions: str, threads: int) -> None:
        self.name = f"native-{instructions}"
        self.weight_bytes = 0
        self._machine = Machine(instructions, threads)
        self.capture = self._machine.capture
        self._arena = Arena()

    def vector(self, weight: Tensor) -> Tensor:
        vector = weight.to(torch.float32, copy=True)
        self.weight_bytes += vector.nbytes
        return vector

    def linear(self, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()) -> Linear:
        if not all(map(q8.is_packed, weights)):  # A matrix has one type.
            weights = [q8.as_floats(each) for each in weights]
        weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
        return self._pack(weight, self.vector(torch.cat(list(biases))) if biases else None)

    def embedding(self, weight: Tensor) -> PackedMatrix:
        return self._pack(weight, None)

    def experts(self, experts: Sequence[Expert]) -> Experts:
        matrices = []
        for gate_up, down in experts:
            assert isinstance(gate_up, PackedMatrix) and isinstance(down, PackedMatrix)
            matrices.append((gate_up.fields(), down.fields()))
        return NativeExperts(self._machine, experts, matrices)

    def overwriter(
        self, layer: Linear | Embedding, weights: Sequence[Tensor], biases: Sequence[Tensor] = ()
    ) -> Callable[[], None] | None:
        return None  # A packed matrix keeps the type of its weights.

    def kv_cache(self, shape: KvShape) -> KvCache:
        return NativeKvCache(self._machine, shape)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        *others, width = x.shape
        assert weight.shape == (width,)
        rows, out = math.prod(others), self._machine.floats(*others, width)
        _kernels.rms_norm(
            self._machine.handle, address(x), address(weight), out.data_ptr(), rows, width, eps
        )
        return out

    def project(
        self, before: Prelude, layer: Linear, x: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        assert isinstance(layer, PackedMatrix)
        return layer(x, add_to, before)

    def silu_gate(self, gate_up: Tensor) -> Tensor:
        rows, both = gate_up.shape
        out = self._machine.floats(rows, both // 2)
        _kernels.silu_gate(self._machine.handle, address(gate_up), out.data_ptr(), rows, both // 2)
        return out

    def gelu_gate(self, gate_up: Tensor) -> Tensor:
        rows, both = gate_up.shape
        out = self._machine.floats(rows, both // 2)
        _kernels.gelu_gate(self._machine.handle, address(gate_up), out.data_ptr(), rows, both // 2)
        return out

    def add_rms_norm(self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor) -> Tensor:
        rows, width = x.shape
        assert weight.shape == (width,) and add_to.shape == x.shape
        arrays = map(address, (x, weight, add_to))
        _kernels.add_rms_norm(self._machine.handle, *arrays, rows, width, eps)
        return add_to

    def scale(self, x: Tensor, factor: float) -> Tensor:
        rows, width = x.shape
        _kernels.scale(self._machine.handle, address(x), rows, width, factor)
        return x

    def attend_one(
        self, queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor | None, scale: float
    ) -> Tensor:
        """Attend from one token of each sample. The shapes are those of transformers' attention."""
        samples, heads, count, key_dim = queries.shape
        _, kv_heads, tokens, value_dim = values.shape
        assert count == 1 and heads % kv_heads == 0 and values.size(0) == samples
        assert keys.shape == (samples, kv_heads, tokens, key_dim)
        assert seen is None or seen.shape == (samples, 1, 1, tokens)
        out = self._machine.floats(samples, 1, heads, value_dim)
        _kernels.attend_one(
            self._machine.handle,
            address(queries),
            strided(keys),
            strided(values),
            0 if seen is None else address(seen, torch.bool),
            out.data_ptr(),
            *(samples, heads, kv_heads, tokens, key_dim, value_dim, scale),
        )
        return out

    def convolve(self, states: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Shift one token into `states`, and return the SiLU of each channel's convolution."""
        samples, channels, width = states.shape
        assert x.shape == (samples, channels, 1) and weight.shape == (channels, 1, width)
        assert bias is None or bias.shape == (channels,)
        out = self._machine.floats(samples, channels, 1)
        arrays = *map(address, (states, x, weight)), 0 if bias is None else address(bias)
        _kernels.convolve(self._machine.handle, *arrays, out.data_ptr(), samples, channels, width)
        return out

    def delta_rule(self, states: Tensor, *inputs: Tensor) -> Tensor:
        """Run gated linear attention, and update `states`. kernels.h describes the inputs."""
        queries, keys, values, decays, betas = inputs
        samples, tokens, key_heads, key_dim = keys.shape
        heads, value_dim = values.shape[2:]
        assert queries.shape == keys.shape and heads % key_heads == 0
        assert values.shape[:3] == decays.shape == betas.shape == (samples, tokens, heads)
        assert states.shape == (samples, heads, key_dim, value_dim)
        out = self._machine.floats(*values.shape)
        sizes = samples, tokens, key_heads, heads, key_dim, value_dim
        _kernels.delta_rule(self._machine.handle, *map(address, (states, *inputs, out)), *sizes)
        return out

    def log_softmax(self, logits: Tensor, temperatures: Sequence[float]) -> Tensor:
        rows, width = logits.shape
        assert len(temperatures) == rows
        divisors, out = (
            torch.tensor(temperatures, dtype=torch.float32),
            self._machine.floats(rows, width),
        )
        _kernels.log_softmax(
            self._machine.handle, address(logits), address(divisors), address(out), rows, width
        )
        return out

    def draw(
        self, logprobs: Tensor, sampling: Sequence[Sampling], uniforms: Sequence[float]
    ) -> Tensor:
        rows, width = logprobs.shape
        pairs = zip(sampling, uniforms, strict=True)
        values = [(s.top_k or width, s.top_p, s.min_p, uniform) for s, uniform in pairs]
        assert len(values) == rows
        options, out = (
            torch.tensor(values, dtype=torch.float64),
            torch.empty(rows, dtype=torch.int64),
        )
        _kernels.draw(
            self._machine.handle, address(logprobs), options.data_ptr(), out.data_ptr(), rows, width
        )
        return out

    def top(self, values: Tensor, count: int) -> Tensor:
        rows, width = values.shape
        assert 0 < count <= width
        out = torch.empty(rows, count, dtype=torch.int64)
        _kernels.top(self._machine.handle, address(values), out.data_ptr(), rows, width, count)
        return out

    def _pack(self, weight: Tensor, bias: Tensor | None) -> PackedMatrix:
        columns = self._machine.panel_outputs
        padded = math.ceil(len(weight) / columns) * columns
        panels = self._arena.take(padded * math.prod(weight.shape[1:]) * weight.itemsize)
        self.weight_bytes += panels.nbytes
        return PackedMatrix(self._machine, weight.contiguous(), bias, panels)
