"""Moves a step's values to and from the device. Sending never waits for the device.

`torch.tensor(..., device=)`, `new_tensor` and indexing by a list all copy from pageable memory,
which waits for everything queued before. A step uses these functions instead.
"""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backend import RawTensor

_CPU = torch.device("cpu")


def send(host: Tensor, device: torch.device) -> Tensor:
    # torch reuses the pinned block only after the copy has run.
    return host if device == _CPU else host.pin_memory().to(device, non_blocking=True)


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    return send(torch.tensor(values, dtype=dtype), device)


def select_rows(matrix: Tensor, rows: Sequence[int]) -> Tensor:
    return matrix.index_select(0, upload(rows, torch.int64, matrix.device))


def download(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Bring tensors of one type to the CPU in one copy, which waits for the device."""
    if len(tensors) < 2 or tensors[0].is_cpu:
        return [tensor.cpu() for tensor in tensors]
    joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = joined.split_with_sizes([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def to_floats(tensor: Tensor) -> "array[float]":
    """Make a flat float32 copy for the engine. This waits for the device."""
    return array("f", tensor.float().cpu().numpy().tobytes())


def as_tensor(raw: RawTensor) -> Tensor:
    """The tensor shares the memory if that is writable. torch has no read-only tensors."""
    data = bytearray(raw.data) if memoryview(raw.data).readonly else raw.data
    return torch.frombuffer(data, dtype=getattr(torch, raw.dtype)).view(raw.shape)


def as_raw(tensor: Tensor) -> RawTensor:
    data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return RawTensor(data, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
