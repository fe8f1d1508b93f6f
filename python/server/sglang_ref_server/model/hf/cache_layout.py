"""Learns what a transformers model keeps between passes, by watching one pass fill its cache."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils

from ...config import StartupError
from .decoder import Decoder

# Sparse attention keeps its indexer's keys in the first, or in transformers 5.17 in the second.
COMPRESSED, INDEXER_KEYS = "compressed_states", "indexer_keys"
_GROWING = ("keys", "values", COMPRESSED, INDEXER_KEYS)  # These attributes of a layer hold tokens.
_COUNTER = "cumulative_length"  # A layer's counts of tokens have names that begin so.


class Part(NamedTuple):
    """One tensor of a cache: a layer's attribute, or one entry of it if it is a dictionary."""

    layer: int
    attribute: str
    key: int | str | None = None

    def read(self, layers: list[Any]) -> Tensor:
        value = getattr(layers[self.layer], self.attribute)
        tensor: Tensor = value if self.key is None else value[self.key]
        return tensor

    def write(self, layers: list[Any], tensor: Tensor) -> None:
        if self.key is None:
            setattr(layers[self.layer], self.attribute, tensor)
        else:
            getattr(layers[self.layer], self.attribute)[self.key] = tensor


class CacheLayout:
    """The tensors of a model's cache. The model may be on the meta device.

    `per_token` has an example of one token's entry in each tensor that grows, such as keys, values
    and an indexer's keys. `per_sample` has an example of each tensor of recurrent state.
    """

    def __init__(self, decoder: Decoder) -> None:
        cache = _empty_cache(decoder.model.config)
        self._empty = [_copy(layer, 0) for layer in cache.layers]
        ids = torch.zeros(1, 2, dtype=torch.int64, device=decoder.device)
        with torch.inference_mode():
            self.example_hidden = decoder.run(cache, {"input_ids": ids})[0]
        self._used: list[Any] = list(cache.layers)
        self._empty += [_plain_layer() for _ in self._used[len(self._empty) :]]
        self.per_token: dict[Part, Tensor] = {}
        self.per_sample: dict[Part, Tensor] = {}
        for part, tensor in _tensors(self._used):
            if part.attribute in _GROWING:
                self.per_token[part] = tensor.new_empty(*tensor.shape[1:-2], tensor.shape[-1])
            else:
                self.per_sample[part] = tensor.new_empty(tensor.shape[1:])
        self.token_bytes = sum(example.nbytes for example in self.per_token.values())
        self.state_bytes = sum(example.nbytes for example in self.per_sample.values())
        self.has_indexer = any(
            part.attribute in (COMPRESSED, INDEXER_KEYS) for part in self.per_token
        )
        if not self.token_bytes + self.state_bytes:
            raise StartupError(f"{type(decoder.model).__name__} does not use transformers' cache")

    def layers(self, past: int) -> list[Any]:
        """Return cache layers that have counted `past` tokens. The caller sets their tensors."""
        return [_copy(layer, past) for layer in (self._used if past else self._empty)]


def _plain_layer() -> Any:
    return cache_utils.DynamicLayer()  # type: ignore[no-untyped-call]


def _empty_cache(config: Any) -> Any:
    cache = DynamicCache(config=config)
    cache.layer_class_to_replicate = cache_utils.DynamicLayer  # Some have more than they state.
    if not getattr(config.get_text_config(decoder=True), "layer_types", None):
        # transformers then guesses at windows, which the model's own masks may not have.
        cache.layers = [_plain_layer() for _ in cache.layers]
    for layer in cache.layers:
        if type(layer).__module__ != cache_utils.__name__:
            raise StartupError(f"{type(layer).__name__} is not one of the common cache layers")
    return cache


def _tensors(layers: list[Any]) -> Iterator[tuple[Part, Tensor]]:
    for index, layer in enumerate(layers):
        for attribute, value in vars(layer).items():
            for key, each in value.items() if isinstance(value, dict) else [(None, value)]:
                if isinstance(each, Tensor) and each.ndim > 1:
                    yield Part(index, attribute, key), each


def _copy(layer: Any, past: int) -> Any:
    twin = object.__new__(type(layer))
    for name, value in vars(layer).items():
        if name.startswith(_COUNTER):
            value = torch.full_like(value, past) if isinstance(value, Tensor) else past
        elif isinstance(value, dict):
            value = copy.copy(value)
        vars(twin)[name] = value
    return twin
