"""Works out from config.json what a model on our own forward pass will take."""

import math
from pathlib import Path

import torch

from ...checkpoint.files import CONFIG, read_json
from ...checkpoint.quantisation import read_quantisation
from ...config import ServerConfig
from ...forecast import Forecast
from .. import device as devices
from ..ops import q8
from ..runner import size_pool
from .architecture import EMBEDDING, HEAD, Architecture

_HALF_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def forecast(
    architecture: Architecture, config: ServerConfig, context_length: int, folder: Path
) -> Forecast:
    device = devices.choose_device(config.device)
    weight_type = devices.choose_weight_type(config.dtype, device, folder)
    ops, is_cpu = devices.name_ops(config, device, weight_type), device.type == "cpu"
    values, quantisation = read_json(folder / CONFIG), read_quantisation(folder)
    stated = _HALF_TYPES.get(str(values.get("dtype") or values.get("torch_dtype")), torch.float32)
    plain_type = weight_type or stated
    layer_type = weight_type or (torch.float32 if quantisation else stated)
    computed_size = 4 if is_cpu else layer_type.itemsize

    counts = {name: math.prod(shape) for name, shape in architecture.tensor_shapes().items()}
    in_layers = sum(count for name, count in counts.items() if name.endswith("_proj.weight"))
    in_routers = sum(count for name, count in counts.items() if name.endswith(".gate.weight"))
    embedding, head = counts[EMBEDDING], counts.get(HEAD, 0)
    in_plain = embedding + head + in_routers
    in_vectors = sum(counts.values()) - in_layers - in_plain
    size = in_layers * layer_type.itemsize + in_plain * plain_type.itemsize
    packed = 0
    if quantisation and quantisation.weight_bytes and not weight_type:
        packed = quantisation.q8_values if ops.startswith("native") else 0
        size = quantisation.weight_bytes - (in_vectors + packed) * 4 + _q8_bytes(packed)
    if is_cpu and ops == "torch":  # It looks tokens up in float32, and packs a tied head apart.
        size += embedding * (4 - plain_type.itemsize * bool(head))
    size += in_vectors * computed_size
    # The largest matrix is there twice for a moment, as it is read and as it is packed.
    largest = max(embedding, 2 * architecture.mlp_size * architecture.hidden_size)
    if packed >= in_layers + embedding + head:
        largest = _q8_bytes(largest)
    else:
        largest *= 8 if is_cpu and ops == "torch" else layer_type.itemsize
    # Whatever config.json says, the files may be 16-bit, and torch's ops may halve float32.
    least_size = 2 if is_cpu and (not weight_type or ops == "torch") else layer_type.itemsize
    # What a quantised checkpoint unpacks to does not depend on the type that it states.
    is_known = quantisation and not (is_cpu and ops == "torch")
    token_bytes = architecture.kv_values * computed_size
    return Forecast(
        path="our own forward pass",
        facts=devices.describe(device, layer_type, ops),
        context_length=context_length,
        generates=not config.is_embedding,
        takes_adapters=True,
        has_experts=architecture.mixture is not None,
        quantisation=quantisation.name if quantisation else "none",
        weight_bytes=size,
        least_weight_bytes=size if is_known else sum(counts.values()) * least_size,
        peak_bytes=largest + size * is_cpu,
        token_bytes=token_bytes,
        free_bytes=devices.most_free_bytes(device),
        advice="--dtype bfloat16, which halves them"
        if layer_type.itemsize > 2 and not packed
        else "",
        size_pool=lambda taken: size_pool(
            config,
            device,
            context_length,
            token_bytes,
            size,
            free=devices.free_bytes(device, taken),
        ),
    )


def _q8_bytes(values: int) -> int:
    return values // q8.BLOCK_INPUTS * q8.BLOCK_BYTES
