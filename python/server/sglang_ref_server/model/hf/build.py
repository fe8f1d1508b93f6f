"""Puts a transformers model behind a runner."""

import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...backend import Capabilities, LoadedModel, choose_context
from ...config import ServerConfig, StartupError
from ...engine.runner import Runner
from .. import device as devices
from ..cores import default_threads
from ..lora import build_adapter, load_adapter
from ..ops.torch_ops import TorchOps
from ..runner import TorchRunner, size_pool
from ..updates.hot_swap import HotSwapper
from . import loading
from .causal import CausalModel
from .encoder import EncoderRunner, usable_positions
from .pairs import PairTokenizer
from .pooling import Fetch, read_transforms
from .weight_store import ModuleWeightStore, detach_from_checkpoint


def select_loader(
    config_folder: Path, config: ServerConfig, fetch: Fetch
) -> Callable[[Path, Path], LoadedModel]:
    settings, task = loading.read_config(config_folder)
    if config.ops not in ("auto", "torch"):
        raise StartupError(f"--ops is {config.ops}, but {settings.model_type} runs on transformers")
    if task == "generate" and config.is_embedding and fetch("modules.json"):
        task = "encode"
    return partial(_load, settings, task, config, fetch)


def _load(
    settings: Any,
    task: loading.Task,
    config: ServerConfig,
    fetch: Fetch,
    folder: Path,
    tokenizer_folder: Path,
) -> LoadedModel:
    device = devices.choose_device(config.device)
    torch.set_num_threads(config.threads or default_threads())
    weight_type = devices.choose_weight_type(config.dtype, device)
    model = loading.load_model(folder, settings, task, device, weight_type)
    detach_from_checkpoint(model)
    context_length = choose_context(
        config, usable_positions(model, loading.max_positions(settings))
    )
    vocab_size, hidden_size = model.get_input_embeddings().weight.shape
    capabilities = Capabilities(generates=False, vocab_size=vocab_size, hidden_size=hidden_size)
    runner: Runner
    causal: CausalModel | None = None
    if task in ("generate", "vision"):
        causal, ops = CausalModel(model), TorchOps(device, model.dtype)
        capacity = size_pool(
            config, device, context_length, causal.token_bytes, causal.weight_bytes
        )
        with loading.explained("make room for the KV pool"):
            causal.allocate(capacity.page_count, capacity.page_size)
        runner = TorchRunner(causal, ops, capacity, pools=config.is_embedding)
        capabilities = dataclasses.replace(
            capabilities,
            generates=not config.is_embedding,
            load_adapter=partial(load_adapter, causal.lora_targets),
            build_adapter=partial(build_adapter, causal.lora_targets),
        )
    else:
        transforms = None
        if task == "encode":
            transforms = read_transforms(
                fetch, device, bidirectional=loading.is_bidirectional(settings)
            )
        tokens = config.max_total_tokens or min(config.max_running_requests * context_length, 2**30)
        runner = EncoderRunner(model, transforms, tokens)
        labels = [str(name) for _, name in sorted(settings.id2label.items()) if transforms is None]
        capabilities = dataclasses.replace(
            capabilities,
            labels=tuple(labels),
            # DeBERTa states 0, takes a pair's segments, and has no use for them.
            segment_count=getattr(settings, "type_vocab_size", 1) or 2,
            tokenize_pair=PairTokenizer(tokenizer_folder) if transforms is None else None,
        )

    def load_again(other: Path) -> Any:
        return loading.load_model(other, settings, task, torch.device("cpu"), weight_type)

    store = ModuleWeightStore(model, load_again, causal)
    capabilities = dataclasses.replace(capabilities, weights=HotSwapper(store, device, weight_type))
    if task == "vision":
        from .images import ImageEncoder

        encoder = ImageEncoder(model, folder, store.guarded)
        store.on_change = encoder.clear_cache
        capabilities = dataclasses.replace(capabilities, images=encoder)
    facts = devices.describe(device, weight_type or model.dtype, "transformers")
    return LoadedModel(runner, capabilities, context_length, facts)
