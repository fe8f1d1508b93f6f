"""tiny's weights: the same numbers on every machine."""

import hashlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from .llama.families import parse_architecture

# Each weight is a signed byte times a power of two, so it is exact in every float type.
# The usual small initialisation would make greedy output repeat one token. Large queries
# and keys make attention selective instead, so that early context changes the answer.
_EXPONENTS = {"embed_tokens": -7, "q_proj": -8, "k_proj": -9, "lm_head": -8}
_DEFAULT_EXPONENT = -9


def write_weights(config: Mapping[str, Any], path: Path) -> None:
    shapes = parse_architecture(config).tensor_shapes()
    tensors = {name: _tensor(name, shape) for name, shape in shapes.items()}
    # save_file would not do: its failures are not OSErrors, and its file ignores the umask.
    path.write_bytes(save(tensors, metadata={"format": "pt"}))


def _tensor(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    # The values come from a hash, because those of torch.randn differ between CPUs.
    stream = bytearray(hashlib.shake_256(name.encode()).digest(math.prod(shape)))
    integers = torch.frombuffer(stream, dtype=torch.int8).reshape(shape).float()
    module = name.split(".")[-2]
    if module.endswith("norm"):
        return 1 + (integers // 4) / 128
    return integers * 2.0 ** _EXPONENTS.get(module, _DEFAULT_EXPONENT)
