"""LoRA adapters, read from PEFT folders."""

import hashlib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..backend import ADAPTER_FILES, InputError, RawTensor
from ..cancellation import stop_if_cancelled
from ..checkpoint.files import read_json
from ..checkpoint.lora_settings import check_settings, check_targeted, layer_setting
from ..config import StartupError
from ..engine.runner import Span
from .device import require_room_to_compute
from .lora_patterns import check_patterns
from .transfer import as_tensor

T = TypeVar("T")
Targets = Mapping[str, tuple[int, int]]  # This maps a layer's name to its (outputs, inputs).
Pairs = dict[str, tuple[Tensor, Tensor]]  # A layer gains x @ first.T @ second.T.

_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_serials = itertools.count()


class LoraAdapter:
    """One adapter's checked weights. Any thread may build it, and the engine's thread uses it.

    `digest` depends only on the weights. `serial` is never reused in this process.
    """

    def __init__(self, name: str, pairs: Pairs) -> None:
        self.name, self.serial = name, next(_serials)
        digest = hashlib.sha256()
        for layer, pair in sorted(pairs.items()):
            stop_if_cancelled()
            digest.update(layer.encode() + b"".join(half.numpy().tobytes() for half in pair))
        self.digest = digest.hexdigest()
        self._pairs: Pairs | None = pairs
        self._prepared: Any = None

    def prepared(self, prepare: Callable[[Pairs], T]) -> T:
        """Return the weights in the model's own layout, which `prepare` makes at the first call."""
        if self._pairs is not None:
            self._prepared, self._pairs = prepare(self._pairs), None
        result: T = self._prepared
        return result


class AdapterRun(NamedTuple):
    """Consecutive rows of a batch that use the same adapter."""

    rows: slice
    adapter: LoraAdapter


def adapter_runs(spans: Sequence[Span]) -> list[AdapterRun]:
    runs, start = [], 0
    for adapter, members in itertools.groupby(spans, lambda span: span.conditioning.adapter):
        end = start + sum(len(span.token_ids) for span in members)
        if adapter is not None:
            assert isinstance(adapter, LoraAdapter)
            runs.append(AdapterRun(slice(start, end), adapter))
        start = end
    return runs


def load_adapter(targets: Targets, name: str, folder: Path) -> LoraAdapter:
    settings_path, weights_path = (folder / file_name for file_name in ADAPTER_FILES)
    try:
        settings = read_json(settings_path)
    except StartupError as error:
        raise InputError(str(error)) from None
    check_settings(settings)  # Bad settings are refused before the larger file is read.
    if not weights_path.is_file():
        raise InputError(f"{folder} has no {weights_path.name}; pickles are never read")
    try:
        tensors = load_file(weights_path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {weights_path}: {error}") from None
    return _adapter(targets, name, settings, tensors)


def build_adapter(
    targets: Targets, name: str, settings: Mapping[str, Any], tensors: Mapping[str, RawTensor]
) -> LoraAdapter:
    check_settings(settings)
    return _adapter(targets, name, settings, {key: as_tensor(raw) for key, raw in tensors.items()})


def _adapter(
    targets: Targets, name: str, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> LoraAdapter:
    halves: dict[str, dict[str, Tensor]] = {}
    # Each tensor is copied as float32, and half of them once more when they are scaled.
    require_room_to_compute(sum(tensor.numel() for tensor in tensors.values()) * 6)
    for key, tensor in tensors.items():
        stop_if_cancelled()
        parts = _TENSOR_NAME.fullmatch(key)
        if not parts or parts[1] not in targets:
            raise InputError(f"{key[:200]!r} is not LoRA on a linear layer of the model's blocks")
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise InputError(f"{key} must hold finite floats")
        halves.setdefault(parts[1], {})[parts[2]] = tensor.to(torch.float32, copy=True)
    if not halves:
        raise InputError("the adapter holds no tensors")
    check_patterns(settings, halves)
    pairs = {layer: _pair(settings, layer, each, *targets[layer]) for layer, each in halves.items()}
    return LoraAdapter(name, pairs)


def _pair(
    settings: Mapping[str, Any], layer: str, halves: Mapping[str, Tensor], outputs: int, inputs: int
) -> tuple[Tensor, Tensor]:
    stop_if_cancelled()
    check_targeted(settings, layer)
    shapes = [tuple(halves[half].shape) if half in halves else None for half in "AB"]
    rank = layer_setting(settings, "r", "rank_pattern", layer)
    if rank < 1 or shapes != (expected := [(rank, inputs), (outputs, rank)]):
        raise InputError(f"{layer} has LoRA shapes {shapes}, but this model and r need {expected}")
    alpha = layer_setting(settings, "lora_alpha", "alpha_pattern", layer)
    return halves["A"], halves["B"] * (alpha / (rank**0.5 if settings.get("use_rslora") else rank))
