"""Pools an input's hidden states into its vector, as a sentence-transformers folder declares."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ...checkpoint.files import read_json, read_json_value
from ...config import StartupError

Transform = Callable[[Tensor], Tensor]
Fetch = Callable[[str], Path | None]


def _weighted_mean(hidden: Tensor) -> Tensor:
    weights = torch.arange(1, len(hidden) + 1).to(hidden)
    return weights @ hidden / weights.sum()


# Older folders choose modes by flags with the second name, and their results are joined in this
# order.
_MODES: dict[str, tuple[str, Transform]] = {
    "cls": ("cls_token", lambda hidden: hidden[0]),
    "max": ("max_tokens", lambda hidden: hidden.amax(0)),
    "mean": ("mean_tokens", lambda hidden: hidden.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda h: h.sum(0) / len(h) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda hidden: hidden[-1]),
}
_ACTIVATIONS: dict[str, Transform] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": F.gelu,
    "Sigmoid": torch.sigmoid,
}
_normalise = partial(F.normalize, dim=0)


def read_transforms(fetch: Fetch, device: torch.device, *, bidirectional: bool) -> list[Transform]:
    if (listing := fetch("modules.json")) is None:
        return [_MODES["cls" if bidirectional else "lasttoken"][1], _normalise]
    modules = read_json_value(listing)
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        raise StartupError(f"{listing} must hold a list of objects")
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise StartupError(
            f"{listing} must list Transformer, Pooling, and then only Dense or Normalize, "
            f"got {', '.join(kinds):.200}"
        )

    def member(module: dict[str, Any], name: str) -> Path:
        folder = str(module.get("path"))
        is_plain = folder.isprintable() and Path(folder).name == folder != ".."
        if not is_plain or (path := fetch(f"{folder}/{name}")) is None:
            raise StartupError(f"{listing} names {folder!r:.80}, which has no {name}")
        return path

    transforms = [_pooling(member(modules[1], "config.json"))]
    for kind, module in zip(kinds[2:], modules[2:], strict=True):
        transforms.append(
            _dense(partial(member, module), device) if kind == "Dense" else _normalise
        )
    return transforms


def _pooling(path: Path) -> Transform:
    settings = read_json(path)
    flagged = [mode for mode, (flag, _) in _MODES.items() if settings.get(f"pooling_mode_{flag}")]
    modes = settings.get("pooling_mode") or flagged
    modes = modes if isinstance(modes, list) else [modes]
    if not modes or not all(str(mode) in _MODES for mode in modes):
        raise StartupError(f"{path}: pooling_mode must be among {', '.join(_MODES)}")
    return lambda hidden: torch.cat([_MODES[mode][1](hidden) for mode in modes])


def _dense(member: Callable[[str], Path], device: torch.device) -> Transform:
    path = member("config.json")
    activation = str(read_json(path).get("activation_function", "Tanh")).rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise StartupError(f"{path}: activation_function must be one of {', '.join(_ACTIVATIONS)}")
    path = member("model.safetensors")
    try:
        tensors = {name: t.to(device, torch.float32) for name, t in load_file(path).items()}
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if tensors.keys() - {"linear.bias"} != {"linear.weight"}:
        raise StartupError(f"{path} must hold linear.weight, and at most linear.bias beside it")
    weight, bias = tensors["linear.weight"], tensors.get("linear.bias")
    return lambda vector: _ACTIVATIONS[activation](F.linear(vector, weight, bias))
