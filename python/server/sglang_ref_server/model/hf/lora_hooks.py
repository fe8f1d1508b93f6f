"""Adds adapters' products to the linear layers of a transformers model, by rows."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ..lora import AdapterRun


class LoraHooks:
    """Knows which layers take adapters, and hooks them for the length of one forward pass."""

    def __init__(self, model: Any, decoder: Any) -> None:
        decoder_parts = set(decoder.modules())
        self._layers = {
            name: layer
            for name, layer in model.named_modules()
            # Experts are left out, because each sees only some of the rows.
            if layer in decoder_parts
            and isinstance(layer, torch.nn.Linear | Conv1D)
            and "experts." not in name
        }
        self.targets = {name: _shape(layer) for name, layer in self._layers.items()}

    @contextlib.contextmanager
    def applying(self, runs: Sequence[AdapterRun]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for rows, adapter in runs:
                for name, pair in adapter.prepared(self._to_device).items():
                    hook = partial(_add, rows, *pair)
                    hooks.enter_context(self._layers[name].register_forward_hook(hook))
            yield

    def _to_device(self, pairs: dict[str, tuple[Tensor, Tensor]]) -> dict[str, list[Tensor]]:
        weights = {name: self._layers[name].weight for name in pairs}
        return {
            name: [half.to(weights[name].device, weights[name].dtype) for half in pair]
            for name, pair in pairs.items()
        }


def _shape(layer: Any) -> tuple[int, int]:
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, Conv1D) else (rows, columns)


def _add(rows: slice, down: Tensor, up: Tensor, _: Any, inputs: Any, output: Tensor) -> None:
    x = inputs[0].flatten(0, -2)[rows]
    output.view(-1, output.shape[-1])[rows].addmm_(x @ down.T, up.T)
