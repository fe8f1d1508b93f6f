"""`--sim-model`: sim with a real model's configuration and tokenizer, and none of its weights."""

import importlib.util
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sglang_scheduler.text import Tokenizer

from ...backend import (
    LONG_TEXT_CHARS,
    Capabilities,
    GroupOptions,
    Ids,
    ImageEncoder,
    LoadedModel,
    Receiver,
    choose_context,
)
from ...checkpoint.metadata import read_metadata
from ...child import Child
from ...config import ServerConfig, StartupError
from ...forecast import Forecast
from ..experts import RoutedSim
from ..runner import SimRunner
from ..shortlist import Shortlist
from .description import describe
from .image_layouts import PROCESSOR_FILES, read_layout
from .pool import size_pool
from .weights import HashedWeights, build_adapter, load_adapter

__all__ = ["PROCESSOR_FILES", "Impersonation"]

_log = logging.getLogger(__name__)


class Impersonation:
    """Holds what a process's workers share of one model. It is used while the server starts."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, config: ServerConfig) -> None:
        self._folder, self._tokenizer, self._config = folder, tokenizer, config
        self._model = model = describe(folder, config)
        self._metadata = read_metadata(folder, tokenizer, model.vocab_size or tokenizer.vocab_size)
        self._context_length = choose_context(config, model.positions)
        self._capacity = size_pool(config, model.cache, self._context_length)
        self._generates = model.is_causal and not config.is_embedding
        self._facts = {"device": "cpu", "dtype": model.dtype, "ops": "sim"}
        self._images, self._why_no_images = self._find_images()
        if self._why_no_images:
            _log.warning("only text is served: %s", self._why_no_images)

    def forecast(self) -> Forecast:
        model, why_not = self._model, self._why_no_images
        return Forecast(
            path="the simulator",
            facts=self._facts,
            context_length=self._context_length,
            generates=self._generates,
            takes_adapters=model.is_causal,
            has_experts=model.routing is not None,
            images="yes" if self._images else f"no: {why_not}" if why_not else "no",
            token_bytes=model.cache.token_bytes,
            state_bytes=model.cache.state_bytes,
            size_pool=lambda _: self._capacity,
        )

    def load(self, is_asynchronous: bool, join: Callable[[GroupOptions], Receiver]) -> LoadedModel:
        """Make one worker's model. With `join` it enters a trainer's group."""
        model, weights = self._model, HashedWeights(self._folder, join)
        capabilities = Capabilities(
            generates=self._generates,
            vocab_size=self._metadata.vocab_size,
            hidden_size=model.hidden_size,
            labels=model.labels,
            segment_count=model.settings.get("type_vocab_size") or 2,
            load_adapter=load_adapter if model.is_causal else None,
            build_adapter=build_adapter if model.is_causal else None,
            weights=weights,
            images=self._images,
            why_no_images=self._why_no_images,
            tokenize_pair=_PairTokenizer(self._tokenizer) if model.labels else None,
        )
        # An embedding has a length of 1, but a classifier's scores have not.
        config = replace(self._config, is_embedding=not (self._generates or model.labels))
        capacity = replace(self._capacity, is_asynchronous=is_asynchronous)
        runner = SimRunner(self._language, capacity, config, weights.salt)
        router = model.routing and RoutedSim(runner, model.routing)
        return LoadedModel(
            router or runner, capabilities, self._context_length, self._facts, router=router
        )

    @cached_property
    def _language(self) -> Shortlist:
        metadata, width = self._metadata, len(self._model.labels) or self._model.hidden_size
        return Shortlist(self._tokenizer, metadata.vocab_size, metadata.eos_token_ids, width)

    def _find_images(self) -> tuple[ImageEncoder | None, str]:
        """As with a real model, a vision tower that cannot be served leaves the text."""
        if not self._model.settings.values.get("vision_config"):
            return None, ""
        if importlib.util.find_spec("PIL") is None:
            return None, "images need Pillow: pip install pillow"
        from .images import HashedImages

        try:
            layout = read_layout(self._folder, self._model.settings, self._tokenizer)
        except StartupError as error:
            return None, str(error)
        if (last := max(layout.token_id, layout.marker_id)) >= self._metadata.vocab_size:
            return None, f"config.json: the image token {last} is outside the vocabulary"
        return HashedImages(layout), ""


class _PairTokenizer:
    """Turns two texts into their ids and segments. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._encode, self._in_child = tokenizer.encode_pair, Child(tokenizer.encode_pair)

    def __call__(self, first: str, second: str) -> tuple[Ids, Ids]:
        is_long = len(first) + len(second) > LONG_TEXT_CHARS
        ids, segments = (self._in_child if is_long else self._encode)(first, second)
        return tuple(ids), tuple(segments)
