"""Reads which experts a transformers model chooses, from what its experts are given.

transformers calls a sparse layer's `experts` with the chosen ids. Where that module gets none,
because it runs every expert on every token, the `router` beside it has a score for each.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...backend import Routing
from ...config import StartupError
from ...engine.runner import Span
from .decoder import Decoder

_PROBE_TOKENS = 3


class RouterHooks:
    """The `Router` of a transformers model, on the engine's thread.

    Its constructor tries one pass, and refuses a model whose choices it cannot read.
    """

    def __init__(self, decoder: Decoder, flag: str) -> None:
        self.listener: Callable[[Span, Any], None] | None = None
        self._chosen: list[tuple[int, Tensor]] | None = None  # It has (layer, ids) during a pass.
        name, found = type(decoder.model).__name__, list(sparse_blocks(decoder.layers))
        if not found:
            raise StartupError(f"{flag} needs a mixture of experts, and {name} has no `experts`")
        for layer, _, block in found:
            block.experts.register_forward_pre_hook(partial(self._given, layer), with_kwargs=True)
        sparse_layers = tuple(layer for layer, _, _ in found)
        heard = {layer for layer, _ in self._probe(decoder)}
        for layer, _, block in found:
            if layer not in heard and hasattr(getattr(block, "router", None), "top_k"):
                block.router.register_forward_hook(partial(self._scored, layer))
        chosen = self._probe(decoder)
        shapes = {ids.shape for _, ids in chosen}
        experts = max(getattr(block.experts, "num_experts", 0) for _, _, block in found)
        is_whole = tuple(layer for layer, _ in chosen) == tuple(sorted(set(sparse_layers)))
        if not (is_whole and experts and len(shapes) == 1 and len(chosen[0][1]) == _PROBE_TOKENS):
            raise StartupError(
                f"{flag}: the routing of {name} cannot be read, since its sparse layers do not "
                "each give one list of equally many experts for every token"
            )
        self.routing = Routing(found[0][1], chosen[0][1].shape[1], experts, sparse_layers)

    @contextlib.contextmanager
    def following(self, spans: Sequence[Span]) -> Iterator[None]:
        """Report the one pass that runs inside, over these spans of equally many tokens."""
        if self.listener is None:
            yield
            return
        with self._collecting() as chosen:
            yield
        ids = torch.stack([each for _, each in chosen], dim=1).cpu().numpy()
        for span, rows in zip(spans, ids.reshape(len(spans), -1, *ids.shape[1:]), strict=True):
            self.listener(span, rows)

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[list[tuple[int, Tensor]]]:
        self._chosen = []
        try:
            yield self._chosen
        finally:
            self._chosen = None

    @torch.inference_mode()
    def _probe(self, decoder: Decoder) -> list[tuple[int, Tensor]]:
        ids = torch.arange(_PROBE_TOKENS, device=decoder.device)[None]
        with self._collecting() as chosen:
            decoder.model(input_ids=ids, use_cache=False)
        return chosen

    def _given(self, layer: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()) if self._chosen is not None else ():
            if isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64):
                self._note(layer, value)
                return

    def _scored(self, layer: int, router: Any, _: Any, output: Any) -> None:
        """A chosen expert's score may round to 0, so the choice is read from the logits."""
        if self._chosen is not None and isinstance(output, tuple) and len(output) == 2:
            scores, logits = output
            if scores.shape == logits.shape and logits.is_floating_point():
                self._note(layer, logits.topk(router.top_k, dim=-1).indices)

    def _note(self, layer: int, ids: Tensor) -> None:
        assert self._chosen is not None
        self._chosen.append((layer, ids.reshape(-1, ids.shape[-1]).clone()))


def sparse_blocks(decoder: nn.Module) -> Iterator[tuple[int, int, Any]]:
    """Yield each module that has `experts`, after its layer's index and the number of layers."""
    for name, module in decoder.named_modules():
        parts = name.split(".")
        place = next((at for at, part in enumerate(parts) if part.isdigit()), None)
        if place is not None and isinstance(getattr(module, "experts", None), nn.Module):
            layers: Any = decoder.get_submodule(".".join(parts[:place]))
            yield int(parts[place]), len(layers), module
