"""A GGUF file's tensors, one at a time: as floats, or still packed in their blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from ...checkpoint.gguf.header import dequantise
from ...checkpoint.gguf.model import GgufModel
from ...checkpoint.gguf.tensors import Placed
from ..ops import q8
from .plain import FLOAT_TYPES, Stored


@dataclass(frozen=True)
class GgufStored(Stored):
    ggml_type: str
    # This gives a matrix as [rows, bytes of a row], with its rows in the order that `read` has.
    read_blocks: Callable[[], torch.Tensor]


def index_gguf(path: Path) -> dict[str, Stored]:
    model = GgufModel(str(path))
    tensors: dict[str, Stored] = {}
    for name, placed in model.tensors.items():
        kind = placed.info.ggml_type
        dtype = kind if kind in FLOAT_TYPES and not placed.is_one_more else "F32"
        read, read_blocks = partial(_read, model, placed), partial(_read_blocks, model, placed)
        shape = placed.info.shape
        read_q8 = partial(_read_q8, model, placed) if kind == "Q8_0" and len(shape) == 2 else None
        tensors[name] = GgufStored(shape, dtype, read, kind, read_blocks, read_q8=read_q8)
    return tensors


def _read_blocks(model: GgufModel, placed: Placed) -> torch.Tensor:
    blocks = torch.from_numpy(model.read_bytes(placed.info))
    return _in_order(blocks, placed) if blocks.dim() == 2 else blocks


def _read_q8(model: GgufModel, placed: Placed) -> torch.Tensor:
    return _read_blocks(model, placed).view(placed.info.shape[0], -1, q8.BLOCK_BYTES)


def _read(model: GgufModel, placed: Placed) -> torch.Tensor:
    blocks, kind = _read_blocks(model, placed), placed.info.ggml_type
    if kind in FLOAT_TYPES:
        values = blocks.view(FLOAT_TYPES[kind])
    else:
        values = torch.from_numpy(dequantise(blocks.numpy(), kind))
    if values.dim() == 1:  # A bias has its rows within a block.
        values = _in_order(values, placed)
    return values.float() - 1 if placed.is_one_more else values


def _in_order(rows: torch.Tensor, placed: Placed) -> torch.Tensor:
    """llama.cpp rotates neighbouring rows of a head, where we pair its first and second halves."""
    if not placed.interleaved_heads:
        return rows
    pairs = rows.view(placed.interleaved_heads, -1, 2, *rows.shape[1:])
    return pairs.transpose(1, 2).reshape(rows.shape)
