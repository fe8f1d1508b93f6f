"""A tensor that stands in a model for a weight which the kernels hold."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

if TYPE_CHECKING:  # An install without a compiler lacks the kernels.
    from ...ops.native.ops import NativeOps, PackedMatrix


class PackedWeight(Tensor):
    """A float32 matrix, or a stack of experts' matrices, whose values are only in packed form.

    Products and lookups run on the kernels. Any other use unpacks a copy, so model code that reads
    the weight is right but slow, and `was_unpacked` tells of it. It is for the engine's thread.
    """

    _ops: "NativeOps"
    _is_transposed: bool  # If set, each matrix is [inputs, outputs].
    matrices: list["PackedMatrix"]
    was_unpacked: bool

    @staticmethod
    def __new__(cls, values: Tensor, ops: "NativeOps", is_transposed: bool) -> "PackedWeight":
        # Otherwise torch would tie a view's version to this tensor's, which fails for a copy.
        with torch.inference_mode():
            self: PackedWeight = cls._make_wrapper_subclass(cls, values.shape, dtype=torch.float32)
        return self

    def __init__(self, values: Tensor, ops: "NativeOps", is_transposed: bool) -> None:
        self._ops, self._is_transposed, self.was_unpacked = ops, is_transposed, False
        self._layout = values.ndim, is_transposed  # Even `ndim` would go through the hook below.
        self.matrices, self.loaded_bytes = [], 0
        for matrix in self._narrowed_matrices(values):
            self.matrices.append(ops.embedding(matrix))
            self.loaded_bytes += matrix.nbytes

    def pack(self, values: Tensor) -> list["PackedMatrix"]:
        """Return what `matrices` would be for these values, and change nothing."""
        return [self._ops.embedding(matrix) for matrix in self._narrowed_matrices(values)]

    def _narrowed_matrices(self, values: Tensor) -> Iterator[Tensor]:
        for matrix in map(_narrowed, values.reshape(-1, *values.shape[-2:])):
            yield matrix.T if self._is_transposed else matrix

    def project(self, x: Tensor, bias: Tensor | None = None, index: int = 0) -> Tensor:
        """Apply one of the matrices to the last dimension of `x`."""
        return self.matrices[index].apply(x.contiguous(), bias)

    def unpack(self, values: range | None = None) -> Tensor:
        """Return a plain copy. Given a range of its values, only those are sure to be set."""
        whole = torch.empty(self.shape, dtype=torch.float32)
        for index, target in enumerate(whole.view(-1, *whole.shape[-2:])):
            first = index * target.numel()
            if values is None or (first < values.stop and values.start < first + target.numel()):
                matrix = self.matrices[index].matrix()
                target.copy_(matrix.T if self._is_transposed else matrix)
        self.was_unpacked = True
        return whole

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SHORTCUTS and (result := _SHORTCUTS[func](*args, **kwargs)) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(f"{func} would change only a copy of a packed weight")
        args, kwargs = tree_map_only(cls, cls.unpack, (args, kwargs or {}))
        return func(*args, **kwargs)


def _narrowed(matrix: Tensor) -> Tensor:
    """Return the matrix in 16 bits if they hold it exactly. The kernels give the same sums."""
    for dtype in (torch.bfloat16, torch.float16) if matrix.itemsize > 2 else ():
        blocks = matrix.split_with_sizes([1, len(matrix) - 1])  # One row rules most types out.
        if all(torch.equal(part.to(dtype), part) for rows in blocks for part in rows.chunk(16)):
            return matrix.to(dtype)
    return matrix


def _fits(x: Tensor, weight: Tensor, *, is_transposed: bool, ndim: int = 2) -> bool:
    return (
        type(weight) is PackedWeight
        and weight._layout == (ndim, is_transposed)
        and type(x) is Tensor
        and x.dtype is torch.float32
        and x.numel() > 0
    )


def layer_forward(layer: Any, is_transposed: bool, input: Tensor) -> Any:
    """Run a linear layer without the way through torch, which costs more than a small product."""
    weight = layer._parameters["weight"]
    if _fits(input, weight, is_transposed=is_transposed):
        return weight.project(input, layer._parameters["bias"])
    return type(layer).forward(layer, input)


# Each shortcut has the arguments of torch's function, and returns None if it does not apply.


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    return weight.project(input, bias) if _fits(input, weight, is_transposed=False) else None


def _addmm(input: Tensor, mat1: Tensor, mat2: Any, **others: Any) -> Any:
    fits = not others and input.ndim == 1 and _fits(mat1, mat2, is_transposed=True)
    return mat2.project(mat1, input) if fits else None


def _bmm(input: Tensor, mat2: Any, **others: Any) -> Any:
    if others or not _fits(input, mat2, is_transposed=True, ndim=3):
        return None
    return torch.stack([mat2.project(rows, index=index) for index, rows in enumerate(input)])


def _embedding(input: Tensor, weight: Any, max_norm: float | None = None, **_: Any) -> Any:
    if max_norm is not None or weight._is_transposed or not input.numel():
        return None
    return weight.matrices[0].lookup(input.flatten().int()).view(*input.shape, -1)


def _as_strided(weight: Any, size: Any, stride: Any, storage_offset: int = 0) -> Any:
    """Reading one expert by its name on disk need not unpack the others."""
    last = storage_offset + sum(
        (count - 1) * step for count, step in zip(size, stride, strict=True)
    )
    return weight.unpack(range(storage_offset, last + 1)).as_strided(size, stride, storage_offset)


_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    torch.addmm: _addmm,
    torch.bmm: _bmm,
    F.embedding: _embedding,
    Tensor.as_strided: _as_strided,
}
