"""Tells from config.json which 16-bit type a checkpoint runs in on a GPU."""

from pathlib import Path
from typing import Any

from .files import CONFIG, read_json
from .quantisation import read_quantisation

_HALF_TYPES = {"bfloat16": "bfloat16", "float16": "float16", "half": "float16"}


def half_type(folder: Path) -> str:
    """Follow SGLang 1.0.1's rule for `--dtype auto`, so that both engines round alike."""
    if (quantisation := read_quantisation(folder)) and quantisation.method == "mxfp4":
        return "bfloat16"
    return stated_half_type(read_json(folder / CONFIG))


def stated_half_type(values: dict[str, Any]) -> str:
    """Apply that rule to the contents of config.json, however the weights are stored."""
    text = found if isinstance(found := values.get("text_config"), dict) else {}
    if half := _HALF_TYPES.get(str(_stated_type(text) or _stated_type(values))):
        return half
    # float16 is the more exact of the two, but Gemma's activations overflow it.
    family = str(text.get("model_type") or values.get("model_type"))
    return "bfloat16" if family.startswith("gemma") else "float16"


def _stated_type(values: dict[str, Any]) -> object:
    return values.get("dtype") or values.get("torch_dtype")
