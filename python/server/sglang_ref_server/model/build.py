"""Chooses how a checkpoint runs: on our own forward pass if that has its architecture."""

import dataclasses
import importlib.util
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from ..backend import Capabilities, LoadedModel, choose_context
from ..checkpoint.files import read_json
from ..checkpoint.quantisation import MODELOPT_CONFIG, read_quantisation
from ..config import ServerConfig, StartupError
from ..engine.runner import Capacity
from ..extras import install_command
from ..forecast import Loader
from . import device as devices
from .llama.architecture import Architecture
from .llama.checkpoint import CheckpointReader
from .llama.families import parse_architecture
from .llama.forecast import forecast
from .llama.model import LlamaModel
from .llama.names import TransformersNames
from .llama.settings import OtherArchitecture
from .lora import build_adapter, load_adapter
from .prefill_chunk import with_long_chunks
from .runner import TorchRunner, pool_sizer
from .updates.hot_swap import HotSwapper


def select_loader(
    config_folder: Path, config: ServerConfig, fetch: Callable[[str], Path | None]
) -> Loader:
    """Choose a loader from config.json, or refuse the model before any weights are fetched."""
    values = read_json(config_folder / "config.json")
    fetch(MODELOPT_CONFIG)
    read_quantisation(config_folder)  # This refuses the formats that are not served.
    reason = "the model declares its own pooling"
    if not (config.is_embedding and fetch("modules.json")):
        try:
            architecture = parse_architecture(values)
        except OtherArchitecture as error:
            reason = str(error)
        else:
            context_length = choose_context(config, architecture.max_positions)
            chosen = architecture, config, context_length
            load = partial(_load, *chosen, pool_sizer(config))
            return Loader(load, partial(forecast, *chosen, config_folder))
    _need_transformers(reason)
    from .hf import build

    return build.select_loader(config_folder, config, fetch)


def convert_tokenizer(folder: Path) -> Path:
    _need_transformers(f"{folder} has no tokenizer.json")
    from .hf import loading

    return loading.convert_tokenizer(folder)


def _need_transformers(reason: str) -> None:
    if not importlib.util.find_spec("transformers"):
        raise StartupError(
            f"{reason}, so the server needs transformers. Run: {install_command('server')}"
        )


def _load(
    architecture: Architecture,
    config: ServerConfig,
    context_length: int,
    size_pool: Callable[..., Capacity],
    folder: Path,
    _: Path,
) -> LoadedModel:
    device = devices.choose_device(config.device)
    weight_type = devices.choose_weight_type(config.dtype, device, folder)
    checkpoint = CheckpointReader(folder, architecture, weight_type)
    ops = devices.choose_ops(config, device, weight_type)
    try:
        model = LlamaModel(architecture, checkpoint, ops)
        capacity = size_pool(device, context_length, model.token_bytes, ops.weight_bytes)
        graph_bytes = model.allocate(capacity, context_length, config.max_running_requests)
    except torch.OutOfMemoryError:
        raise StartupError(f"the model and its KV pool do not fit on {device}") from None
    capacity = dataclasses.replace(capacity, graph_bytes=graph_bytes)
    # The torch ops keep short chunks, since their attention takes memory for chunk times context.
    if device.type == "cuda" and ops.name == "triton":
        total = torch.cuda.get_device_properties(device).total_memory
        capacity = with_long_chunks(capacity, total)
    store = TransformersNames(model, architecture)
    capabilities = Capabilities(
        generates=not config.is_embedding,
        vocab_size=architecture.vocab_size,
        hidden_size=architecture.hidden_size,
        load_adapter=partial(load_adapter, architecture.lora_targets()),
        build_adapter=partial(build_adapter, architecture.lora_targets()),
        weights=HotSwapper(store, device, weight_type, bool(read_quantisation(folder))),
    )
    runner = TorchRunner(model, ops, capacity, pools=config.is_embedding)
    facts = devices.describe(device, weight_type or checkpoint.stored_type, ops.name)
    hardware = devices.hardware(device)
    return LoadedModel(runner, capabilities, context_length, facts, hardware, model.router)
