"""Works out what a transformers model will take, by building it on the meta device."""

import logging
from pathlib import Path
from typing import Any

import torch

from ...backend import choose_context
from ...checkpoint.quantisation import read_quantisation
from ...config import ServerConfig, StartupError
from ...engine.runner import Capacity
from ...forecast import Forecast
from .. import device as devices
from ..runner import size_pool
from . import loading
from .cache_layout import CacheLayout
from .decoder import Decoder
from .encoder import usable_positions
from .images.families import FAMILIES
from .native.substitution import matrices
from .routers import sparse_blocks

_log = logging.getLogger(__name__)

# A smaller model loads soon enough that the start need not measure its cache beforehand.
_WORTH_A_PASS_BYTES = 1 << 30


def uses_kernels(config: ServerConfig) -> bool:
    """Whether the model's matrices go to the C kernels. It refuses ops that the device lacks."""
    device = devices.choose_device(config.device)
    if device.type != "cpu" and config.ops in ("auto", "torch"):
        return False
    return devices.name_ops(config, device, torch.float32).startswith("native")


def forecast(settings: Any, task: loading.Task, config: ServerConfig, folder: Path) -> Forecast:
    device = devices.choose_device(config.device)
    weight_type = devices.choose_weight_type(config.dtype, device, folder) or torch.float32
    is_cpu, is_causal = device.type == "cpu", task in ("generate", "vision")
    model = loading.build_blank(settings, task, torch.float32 if is_cpu else weight_type)
    context_length = choose_context(
        config, usable_positions(model, loading.max_positions(settings))
    )
    parameters = list(model.parameters())
    size = least_size = loading_size = sum(parameter.nbytes for parameter in parameters)
    # Each tensor is copied once it is loaded. Dequantised experts all wait to be fused.
    extra = max(parameter.nbytes for parameter in parameters)
    if quantisation := read_quantisation(folder):
        extra += sum(parameter.nbytes for parameter in parameters if parameter.dim() > 2)

    if uses_kernels(config):
        least_size -= _packed_values(model, is_causal) * 2
        stated = None if quantisation else settings.dtype
        if {weight_type, stated} & {torch.float16, torch.bfloat16}:  # Widening adds no bits.
            size = least_size

    layout = (
        _layout(model)
        if is_causal and (config.dry_run or loading_size > _WORTH_A_PASS_BYTES)
        else None
    )

    def size_cache(taken: int) -> Capacity | None:
        if layout is None:
            return None
        token_bytes, state_bytes = layout.token_bytes, layout.state_bytes
        free = devices.free_bytes(device, taken)
        return size_pool(config, device, context_length, token_bytes, size, state_bytes, free)

    if is_cpu:
        advice = "a GPU, where they take half as much as in the CPU's float32"
    else:
        advice = "--dtype bfloat16, which halves them" if weight_type.itemsize > 2 else ""
    return Forecast(
        path="transformers",
        facts=devices.describe(device, weight_type, "transformers"),
        context_length=context_length,
        generates=is_causal and not config.is_embedding,
        takes_adapters=is_causal,
        has_experts=any(sparse_blocks(model)),
        images=_images(settings.model_type) if task == "vision" else "no",
        quantisation=quantisation.name if quantisation else "none",
        weight_bytes=size,
        least_weight_bytes=least_size,
        loading_bytes=loading_size if loading_size > least_size else 0,
        peak_bytes=loading_size + extra,
        token_bytes=layout.token_bytes if layout else None if is_causal else 0,
        state_bytes=layout.state_bytes if layout else 0,
        free_bytes=devices.most_free_bytes(device),
        advice=advice,
        size_pool=size_cache,
    )


def _packed_values(model: Any, is_causal: bool) -> int:
    layers = Decoder(model).layers if is_causal else model.base_model
    weights = {getattr(module, name) for module, name, _ in matrices(model, layers)}
    return sum(map(torch.numel, weights))


def _layout(model: Any) -> CacheLayout | None:
    try:
        return CacheLayout(Decoder(model))
    except StartupError:
        raise
    except Exception as error:  # Code that looks at a tensor's values cannot run without them.
        _log.debug("the model does not run on the meta device: %r", error)
        return None


def _images(kind: str) -> str:
    if kind in FAMILIES:
        return "yes, if its processor loads"
    return f"no: those of model_type {kind!r} are not supported, so only text is served"
