"""Puts a transformers model behind a runner."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...backend import Capabilities, LoadedModel, choose_context
from ...checkpoint.quantisation import read_quantisation
from ...config import ServerConfig, StartupError
from ...engine.runner import Capacity, Runner
from ...forecast import Loader
from .. import device as devices
from ..cores import default_threads
from ..lora import build_adapter, load_adapter
from ..ops.torch_ops import TorchOps
from ..runner import TorchRunner, pool_sizer
from ..updates.hot_swap import HotSwapper
from . import loading
from .causal import CausalModel
from .encoder import EncoderRunner, usable_positions
from .forecast import forecast, uses_kernels
from .inputs import embeds_per_layer
from .native.substitution import substitute
from .pairs import PairTokenizer
from .pooling import Transform, default_pooling, read_pooling, warn_of_unused_modules
from .probe import single_pass_check
from .sentence_folder import Cut, Fetch, SentenceFolder
from .weight_store import ModuleWeightStore, detach_from_checkpoint

_log = logging.getLogger(__name__)


def select_loader(config_folder: Path, config: ServerConfig, fetch: Fetch) -> Loader:
    settings, task = loading.read_config(config_folder)
    if config.ops == "triton":
        raise StartupError(f"--ops is {config.ops}, but {settings.model_type} runs on transformers")
    two_way_key = loading.two_way_key(config_folder) if task in ("generate", "vision") else None
    if two_way_key and not (task == "generate" and config.is_embedding):
        raise StartupError(
            f"config.json: {two_way_key} lets tokens see later ones, so the model cannot generate; "
            "a text model can be served with --is-embedding"
        )
    if task == "generate" and config.is_embedding and (two_way_key or fetch("modules.json")):
        task = "encode"
    chosen = settings, task, config
    load = partial(_load, *chosen, pool_sizer(config), fetch)
    return Loader(load, partial(forecast, *chosen, config_folder))


def _load(
    settings: Any,
    task: loading.Task,
    config: ServerConfig,
    size_pool: Callable[..., Capacity],
    fetch: Fetch,
    folder: Path,
    tokenizer_folder: Path,
) -> LoadedModel:
    device = devices.choose_device(config.device)
    weight_type = devices.choose_weight_type(config.dtype, device, folder)
    kernels: Any = devices.choose_ops(config, device, weight_type) if uses_kernels(config) else None
    torch.set_num_threads(config.threads or default_threads())  # torch computes all the rest.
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
        causal, ops = CausalModel(model, kernels), kernels or TorchOps(device, model.dtype)
        capacity = size_pool(
            device,
            context_length,
            causal.token_bytes,
            causal.weight_bytes,
            causal.state_bytes,
        )
        capacity = dataclasses.replace(capacity, whole_prompts=causal.batching.as_generate)
        with loading.explained("make room for the KV pool"):
            causal.allocate(capacity)
        runner = TorchRunner(causal, ops, capacity, pools=config.is_embedding)
        capabilities = dataclasses.replace(
            capabilities,
            generates=not config.is_embedding,
            takes_embeddings=not embeds_per_layer(model),
            load_adapter=partial(load_adapter, causal.lora_targets),
            build_adapter=partial(build_adapter, causal.lora_targets),
        )
    else:
        pool: Transform | None = None
        cut: Cut | None = None
        if listing := fetch("modules.json"):
            declared = SentenceFolder(fetch)
            if task == "encode":
                pool = read_pooling(listing, fetch, declared, device)
            else:
                warn_of_unused_modules(listing)
            declared.warn_of_text_settings()
            # --context-length outranks the length that the folder declares.
            length = config.context_length or declared.max_length()
            if 1 < length < context_length:
                if pool is None:
                    _log.warning("a classifier's inputs are not cut at max_seq_length, %d", length)
                elif declared.text.message_format:
                    context_length = length  # A cut would take the template's ending too.
                else:
                    cut = declared.cut(length, tokenizer_folder)
        elif task == "encode":
            pool = default_pooling(is_encoder=loading.is_bidirectional(settings))
        tokens = config.max_total_tokens or min(config.max_running_requests * context_length, 2**30)
        if kernels:
            with loading.explained(f"run {type(model).__name__}"):
                check = single_pass_check(model, context_length)
            substitute(model, model.base_model, kernels, check)
        runner = EncoderRunner(model, pool, cut, tokens)
        labels = [str(name) for _, name in sorted(settings.id2label.items()) if pool is None]
        capabilities = dataclasses.replace(
            capabilities,
            labels=tuple(labels),
            # DeBERTa states 0, takes a pair's segments, and has no use for them.
            segment_count=getattr(settings, "type_vocab_size", 1) or 2,
            tokenize_pair=PairTokenizer(tokenizer_folder) if pool is None else None,
        )

    def load_again(other: Path) -> Any:
        return loading.load_model(other, settings, task, torch.device("cpu"), weight_type)

    store = ModuleWeightStore(model, folder, load_again, causal)
    weights = HotSwapper(store, device, weight_type, bool(read_quantisation(folder)))
    capabilities = dataclasses.replace(capabilities, weights=weights)
    if task == "vision":
        capabilities = _with_images(capabilities, model, folder, store)
    facts = devices.describe(device, weight_type or model.dtype, "transformers")
    router = causal.hook_router(config.experts_flag) if causal and config.experts_flag else None
    hardware = devices.hardware(device) + (f", {kernels.name}" if kernels else "")
    return LoadedModel(runner, capabilities, context_length, facts, hardware, router)


def _with_images(
    capabilities: Capabilities, model: Any, folder: Path, store: ModuleWeightStore
) -> Capabilities:
    """Add the image encoder, or else the reason why the model serves only text."""
    try:
        with loading.explained("prepare the model for images"):
            from .images.encoder import ImageEncoder  # Only this needs Pillow.

            encoder = ImageEncoder(model, folder, store.guarded)
    except StartupError as error:
        _log.warning("only text is served: %s", error)
        return dataclasses.replace(capabilities, why_no_images=str(error))
    store.on_change = encoder.clear_cache
    return dataclasses.replace(capabilities, images=encoder)
