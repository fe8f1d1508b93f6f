"""`--model-path sim`: a runner without torch, under the real scheduler."""

from dataclasses import replace
from pathlib import Path

from sglang_scheduler.text import Tokenizer

from ..backend import Capabilities, LoadedModel
from ..checkpoint.files import read_json
from ..config import ServerConfig, StartupError
from ..engine.runner import RECURRENT, Capacity
from ..forecast import Forecast
from .experts import RoutedSim
from .language import HIDDEN_SIZE, Language
from .runner import STATE_BYTES, SimRunner

__all__ = ["Language", "forecast", "is_asynchronous", "load", "refuse_hardware_flags", "vocab_size"]

_CONTEXT_LENGTH = 32_768
_POOL_TOKENS = 1 << 18
_STATE_SLOTS = 1 << 12
_FACTS = {"device": "cpu", "dtype": "float32", "ops": "sim"}


def vocab_size(folder: Path, tokenizer: Tokenizer) -> int:
    """Take the larger of the two sizes, since a model's table is often padded."""
    stated = read_json(folder / "config.json", required=False).get("vocab_size")
    return max(tokenizer.vocab_size, stated if type(stated) is int else 0)


def load(config: ServerConfig, language: Language) -> LoadedModel:
    context_length, capacity = _sizes(config)
    capabilities = Capabilities(
        generates=not config.is_embedding, vocab_size=language.vocab_size, hidden_size=HIDDEN_SIZE
    )
    runner = SimRunner(language, capacity, config)
    router = RoutedSim(runner) if config.experts_flag else None
    return LoadedModel(router or runner, capabilities, context_length, _FACTS, router=router)


def forecast(config: ServerConfig) -> Forecast:
    context_length, capacity = _sizes(config)
    return Forecast(
        path="the simulator",
        facts=_FACTS,
        context_length=context_length,
        generates=not config.is_embedding,
        takes_adapters=False,
        has_experts=True,
        token_bytes=capacity.token_bytes,
        state_bytes=capacity.state_bytes,
        size_pool=lambda _: capacity,
    )


def refuse_hardware_flags(config: ServerConfig) -> None:
    # A real model's type decides the size of its cache.
    dtypes = (config.dtype if config.sim_model else "auto",)
    for name, allowed in {"dtype": dtypes, "ops": ("auto",), "device": ("auto", "cpu")}.items():
        if getattr(config, name) not in allowed:
            raise StartupError(f"--{name} has no meaning for sim")


def is_asynchronous(config: ServerConfig) -> bool:
    return config.sim_decode_ms > 0 or config.step_times is not None


def _sizes(config: ServerConfig) -> tuple[int, Capacity]:
    refuse_hardware_flags(config)
    context_length = config.context_length or _CONTEXT_LENGTH
    tokens = config.max_total_tokens or max(_POOL_TOKENS, context_length + config.page_size)
    if tokens < config.page_size:
        raise StartupError(f"--max-total-tokens is less than one page of {config.page_size}")
    capacity = Capacity(
        page_count=tokens // config.page_size,
        page_size=config.page_size,
        token_bytes=STATE_BYTES,
        is_asynchronous=is_asynchronous(config),
    )
    if config.sim_recurrent:
        slots = config.max_mamba_cache_size or _STATE_SLOTS
        capacity = replace(
            capacity, abilities=RECURRENT, state_slots=slots, state_bytes=STATE_BYTES
        )
    return context_length, capacity
