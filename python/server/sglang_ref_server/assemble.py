"""From the operator's choices to an engine. The only place that picks a backend."""

import os
from pathlib import Path

from sglang_scheduler.errors import SchedulerError
from sglang_scheduler.text import Tokenizer

from . import checkpoint, tiny
from .card import read_card
from .config import ServerConfig, StartupError
from .deployment import Deployment
from .engine.loop import Engine
from .engine.scheduler import Limits, Scheduler


def assemble(config: ServerConfig) -> tuple[Engine, Deployment]:
    """Load the model, and return an engine that is not started yet."""
    from .model.architecture import read_architecture
    from .model.runner import TorchRunner

    model_name = _expand(config.model_path)
    architecture = read_architecture(checkpoint.find_config(model_name))
    context_length = config.context_length or architecture.max_positions
    if context_length > architecture.max_positions:
        raise StartupError(
            f"--context-length is {context_length}, "
            f"but the model has {architecture.max_positions} positions"
        )
    folder = checkpoint.find_model(model_name)
    tokenizer_name = _expand(config.tokenizer_path) if config.tokenizer_path else model_name
    flag = "--tokenizer-path" if config.tokenizer_path else "--model-path"
    tokenizer_folder = checkpoint.find_tokenizer(flag, tokenizer_name)
    try:
        tokenizer = Tokenizer.load(tokenizer_folder)
    except SchedulerError as error:
        raise StartupError(str(error)) from None
    card = read_card(folder, tokenizer, architecture.vocab_size)

    runner = TorchRunner(folder, architecture, config, context_length)
    is_local = Path(tokenizer_name).expanduser().exists()
    deployment = Deployment(
        config=config,
        card=card,
        capacity=runner.capacity,
        context_length=context_length,
        tokenizer_folder=tokenizer_folder,
        tokenizer_path=os.fspath(tokenizer_folder) if is_local else tokenizer_name,
        backend=runner.describe(),
    )
    scheduler = Scheduler(runner.capacity, _limits(deployment), tokenizer)
    return Engine(scheduler, runner), deployment


def _expand(name: str) -> str:
    if name != tiny.NAME:
        return name
    from .model.tiny_weights import write_weights

    return os.fspath(tiny.ensure_folder(write_weights))


def _limits(deployment: Deployment) -> Limits:
    config = deployment.config
    chunk = config.chunked_prefill_size
    return Limits(
        max_length=deployment.max_length,
        max_running=config.max_running_requests,
        max_queued=config.max_queued_requests,
        prefill_tokens_per_step=chunk if chunk > 0 else deployment.capacity.tokens,
        cache_prefixes=not config.disable_radix_cache,
        draft_tokens=config.speculative_num_draft_tokens if config.speculative_algorithm else 0,
    )
