"""A digest of everything, apart from weights and inputs, that decides the bits of a page's KV."""

import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .backend import LoadedModel

_LIBRARIES = {"sim": (), "transformers": ("torch", "transformers"), "triton": ("torch", "triton")}


def kv_origin(model: LoadedModel, model_config: Mapping[str, Any]) -> bytes:
    """The back end's code counts by its content, since a version's number may stay as it is.

    Call this at the start. After an upgrade, the files are no longer the code that runs.
    """
    facts, capacity = model.facts, model.runner.capacity
    settings = [
        model_config,
        [facts["ops"], facts["dtype"], capacity.page_size, capacity.token_bytes],
        [platform.machine(), model.hardware],
        model.context_length,  # Some schemes of positions scale with it.
        [_version(name) for name in _LIBRARIES.get(facts["ops"], ("torch",))],
    ]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    code = Path(__file__).with_name("sim" if facts["ops"] == "sim" else "model")
    for path in sorted(code.rglob("*")):
        if path.suffix in (".py", ".so"):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.digest()


def _version(library: str) -> str:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # Triton is also shipped under other names.
        return ""
