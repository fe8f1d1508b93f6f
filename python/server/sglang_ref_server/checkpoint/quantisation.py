"""Tells from config.json how a checkpoint is quantised, and refuses the formats that we lack."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..config import StartupError
from .files import CONFIG, GGUF_LINK, read_json
from .gguf.choice import is_gguf

# NVIDIA's older checkpoints state their format in this file instead.
MODELOPT_CONFIG = "hf_quant_config.json"
_KEY = "quantization_config"
_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "hqq": "HQQ", "mxfp8": "MXFP8", "nvfp4": "NVFP4"}
_USUAL_BLOCK = (128, 128)


@dataclass(frozen=True, slots=True)
class Quantisation:
    method: Literal["fp8", "mxfp4", "gguf"]
    name: str
    # One FP8 scale may cover a block of so many rows and columns.
    blocks: tuple[tuple[int, int], ...] = ()
    # A GGUF header tells how much its tensors take on the CPU once they are dequantised.
    weight_bytes: int | None = None
    q8_values: int = 0  # So many of those values are Q8_0, which the native ops keep packed.


def read_quantisation(folder: Path) -> Quantisation | None:
    values = read_json(folder / CONFIG, required=False)
    for section in (values, values.get("text_config")):
        if isinstance(section, dict) and (found := section.get(_KEY)):
            if section.get("expert_dtype") == "fp4":
                raise _refusal("FP8 with FP4 experts")
            return _parse(found)
    if found := values.get("compression_config"):
        return _parse(found)
    if isinstance(found := values.get("quantization"), dict) and "bits" in found:
        raise _refusal("MLX")
    found = read_json(folder / MODELOPT_CONFIG, required=False).get("quantization")
    return _modelopt(found) if isinstance(found, dict) and found.get("quant_algo") else None


def refuse_gguf(path: Path) -> None:
    """Check the path of a weight update, which must be a folder of safetensors."""
    names = [path.name] if os.path.isfile(path) else []
    with contextlib.suppress(OSError):
        names += os.listdir(path)
    has_usual = any(name.endswith(".safetensors") for name in names)
    if GGUF_LINK in names or (any(map(is_gguf, names)) and not has_usual):
        raise StartupError("weights are not updated from GGUF; give a folder of safetensors")


def _parse(settings: Any) -> Quantisation:
    if not isinstance(settings, dict):
        raise StartupError(f"{CONFIG}: {_KEY} must be an object, got {settings!r:.80}")
    match method := str(settings.get("quant_method", "")).lower():
        case "fp8" | "fbgemm_fp8":
            return Quantisation("fp8", "FP8", (_block(settings.get("weight_block_size")),))
        case "mxfp4":
            return Quantisation("mxfp4", "MXFP4")
        case "gguf":
            size, packed = settings.get("weight_bytes"), settings.get("q8_0_values")
            name = f"GGUF {settings.get('type', '')}".strip()
            size, packed = size if type(size) is int else None, packed if type(packed) is int else 0
            return Quantisation("gguf", name, weight_bytes=size, q8_values=packed)
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case "modelopt" | "" if settings.get("quant_algo"):
            return _modelopt(settings)
        case "" if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            raise _refusal("bitsandbytes")
        case "":
            raise _refusal("MLX" if "group_size" in settings else "a format with no quant_method")
    raise _refusal(_NAMES.get(method, method))


def _modelopt(settings: Mapping[str, Any]) -> Quantisation:
    if (algorithm := str(settings["quant_algo"])) not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        raise _refusal(f"ModelOpt {algorithm}")
    return Quantisation("fp8", "FP8")


def _compressed_tensors(settings: Mapping[str, Any]) -> Quantisation:
    """Take the checkpoints that are plain FP8. The same container holds many other formats."""
    layout, groups = str(settings.get("format")), settings.get("config_groups")
    if layout not in ("float-quantized", "naive-quantized") or not isinstance(groups, dict):
        raise _refusal(f"compressed-tensors {layout.replace('nvfp4', 'NVFP4')}")
    sparsity = settings.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise _refusal("compressed-tensors with a sparsity_config")
    if settings.get("transform_config"):
        raise _refusal("compressed-tensors with a transform_config")
    blocks = []
    for group in groups.values():
        weights = group.get("weights") if isinstance(group, dict) else None
        if not isinstance(weights, dict):
            continue
        kind = f"{weights.get('type')}{weights.get('num_bits')}"
        if kind != "float8":
            raise _refusal(f"compressed-tensors {kind}")
        if weights.get("symmetric") is False or weights.get("actorder") in ("group", True):
            raise _refusal("compressed-tensors with zero points or reordered columns")
        is_grouped = weights.get("strategy") == "group"
        size = [1, weights.get("group_size")] if is_grouped else weights.get("block_structure")
        blocks.append(_block(size))
    return Quantisation("fp8", "FP8", tuple(blocks))


def _block(size: Any) -> tuple[int, int]:
    match size:
        case None:
            return _USUAL_BLOCK
        case [int() | float(), int() | float()] if all(0 < n < 2**31 and n % 1 == 0 for n in size):
            return int(size[0]), int(size[1])
    raise StartupError(
        f"{CONFIG}: the block size in {_KEY} must be two positive integers, got {size!r:.80}"
    )


def _refusal(name: str) -> StartupError:
    shown = name[:80] if name.isprintable() else f"{name!r:.80}"
    return StartupError(
        f"the checkpoint is quantised with {shown}, which is not served; FP8, MXFP4 and GGUF are"
    )
