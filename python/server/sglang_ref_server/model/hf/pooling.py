"""Pools an input's hidden states into its vector, as a sentence-transformers folder declares."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sglang_scheduler.text._sentence_settings import MODEL_CONFIG, section

from ...checkpoint.files import read_json, read_json_value
from ...config import StartupError
from .sentence_folder import Fetch, SentenceFolder, warn_of_unknown

_log = logging.getLogger(__name__)

Transform = Callable[[Tensor], Tensor]

_TOKENS, _VECTOR = "token_embeddings", "sentence_embedding"
# Each kind of model has a name for its result.
_RESULTS = {"SentenceTransformer": _VECTOR, "CrossEncoder": "scores"}
_KINDS = ("Pooling", "Dense", "Normalize", "Dropout")
_NAME_KEYS = ("module_input_name", "module_output_name")
_DENSE_KEYS = ("in_features", "out_features", "bias", "activation_function", "use_residual")
_POOLING_KEYS = ("embedding_dimension", "word_embedding_dimension", "pooling_mode")


class _Module(NamedTuple):
    """A module reads one named tensor and writes one, which may have the same name."""

    reads: str
    writes: str
    transform: Transform


def _weighted_mean(hidden: Tensor) -> Tensor:
    weights = torch.arange(1, len(hidden) + 1).to(hidden)
    return weights @ hidden / weights.sum()


# Older folders choose modes by flags with the second name, and their results are joined in this
# order.
_MODES: dict[str, tuple[str, Transform]] = {
    "cls": ("cls_token", lambda hidden: hidden[0]),
    "max": ("max_tokens", lambda hidden: hidden.amax(0)),
    "mean": ("mean_tokens", lambda hidden: hidden.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda h: h.sum(0) / len(h) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda hidden: hidden[-1]),
}
_ACTIVATIONS: dict[str, Transform] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": torch.relu,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "Sigmoid": torch.sigmoid,
}
_normalise = partial(F.normalize, dim=-1)


def default_pooling(*, is_encoder: bool) -> Transform:
    return lambda hidden: _normalise(hidden[0 if is_encoder else -1])


def read_pooling(
    listing: Path, fetch: Fetch, folder: SentenceFolder, device: torch.device
) -> Transform:
    """Chain the modules that modules.json lists after the Transformer."""
    entries = _entries(listing)
    folder.check_transformer()
    if (result := _RESULTS.get(str(folder.model.get("model_type", "SentenceTransformer")))) is None:
        raise StartupError(f"{MODEL_CONFIG}: model_type must be {' or '.join(_RESULTS)}")
    width = folder.model.get("truncate_dim")
    if width is not None and (type(width) is not int or width < 1):
        raise StartupError(f"{MODEL_CONFIG}: truncate_dim must be a positive integer")

    modules: list[_Module] = []
    ranks = {_TOKENS: 2}  # A tensor has a row for each token until it is pooled.
    for kind, path in entries:
        member = partial(_member, listing, fetch, path)
        if kind == "Pooling":
            module = _pooling(member("config.json"), folder)
        elif kind == "Dense":
            module = _dense(member, device)
        elif kind == "Normalize":
            config_path = fetch(f"{path}/config.json") if path else None
            config = read_json(config_path) if config_path else {}
            warn_of_unknown(config_path, config, _NAME_KEYS)
            module = _named(config, _normalise)
        else:
            continue  # Dropout acts only in training.
        if module.reads not in ranks:
            raise StartupError(f"{listing}: nothing gives {kind}'s input {module.reads!r:.80}")
        ranks[module.writes] = ranks[module.reads] - (kind == "Pooling")
        modules.append(module)
    if ranks.get(result) != 1:
        raise StartupError(f"{listing}: no module_output_name is a pooled {result}")

    def pool(hidden: Tensor) -> Tensor:
        tensors = {_TOKENS: hidden}
        for reads, writes, transform in modules:
            tensors[writes] = transform(tensors[reads])
        return tensors[result][:width]

    return pool


def warn_of_unused_modules(listing: Path) -> None:
    """A classifier gives its own scores, whatever modules.json would go on to do."""
    if isinstance(modules := read_json_value(listing), list) and modules[1:]:
        _log.warning("the model is a classifier, so the modules in %s are not applied", listing)


def _entries(listing: Path) -> list[tuple[str, str]]:
    """Return the kind and the folder of each module after the Transformer."""
    modules = read_json_value(listing)
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        raise StartupError(f"{listing} must hold a list of objects")
    types = [str(module.get("type")) for module in modules]
    kinds = [name.rpartition(".")[2] for name in types]
    if kinds[:1] != ["Transformer"] or "Pooling" not in kinds or set(kinds[1:]) - set(_KINDS):
        raise StartupError(
            f"{listing} must list Transformer, Pooling, and otherwise only Dense, Normalize or "
            f"Dropout, got {', '.join(kinds):.200}"
        )
    for name in types:
        if not name.startswith("sentence_transformers."):
            raise StartupError(f"{listing} has {name!r:.80}; a checkpoint's own code is never run")
    paths = [str(module.get("path") or "") for module in modules]
    if paths[0] not in ("", "."):
        raise StartupError(f"{listing}: the Transformer's path must be empty, got {paths[0]!r:.80}")
    for path in paths[1:]:
        if not (path.isprintable() and Path(path).name == path != ".."):
            raise StartupError(f"{listing}: a path must name a folder beside it, got {path!r:.80}")
    return list(zip(kinds[1:], paths[1:], strict=True))


def _member(listing: Path, fetch: Fetch, folder: str, name: str) -> Path:
    if not folder or (path := fetch(f"{folder}/{name}")) is None:
        raise StartupError(f"{listing} names {folder!r:.80}, which has no {name}")
    return path


def _named(config: Mapping[str, Any], transform: Transform) -> _Module:
    reads = str(config.get("module_input_name") or _VECTOR)
    return _Module(reads, str(config.get("module_output_name") or reads), transform)


def _pooling(path: Path, folder: SentenceFolder) -> _Module:
    config = read_json(path)
    flags = {f"pooling_mode_{flag}": mode for mode, (flag, _) in _MODES.items()}
    warn_of_unknown(path, config, (*_POOLING_KEYS, "include_prompt", *flags))
    modes = config.get("pooling_mode") or [flags[key] for key in flags if config.get(key)] or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if not all(str(mode) in _MODES for mode in modes):
        raise StartupError(f"{path}: pooling_mode must be among {', '.join(_MODES)}")
    if not config.get("include_prompt", True) and not folder.text.message_format:
        problem = f"{path}: include_prompt is false, but Embed cannot tell where a prompt ends"
        if folder.text.prompt:
            raise StartupError(problem)
        if any(section(folder.model, "prompts").values()):
            _log.warning("%s, so only inputs without one are pooled as intended", problem)
    return _Module(
        _TOKENS, _VECTOR, lambda hidden: torch.cat([_MODES[m][1](hidden) for m in modes])
    )


def _dense(member: Callable[[str], Path], device: torch.device) -> _Module:
    config = read_json(path := member("config.json"))
    warn_of_unknown(path, config, (*_DENSE_KEYS, *_NAME_KEYS))
    origin, _, name = str(config.get("activation_function", "Tanh")).rpartition(".")
    if name not in _ACTIVATIONS or not (origin.startswith("torch.") or name == "Tanh"):
        raise StartupError(f"{path}: activation_function must be torch's {', '.join(_ACTIVATIONS)}")
    path = member("model.safetensors")
    try:
        tensors = {key: t.to(device, torch.float32) for key, t in load_file(path).items()}
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    inputs, outputs = config.get("in_features"), config.get("out_features")
    has_residual = bool(config.get("use_residual"))
    expected: dict[str, tuple[Any, ...]] = {"linear.weight": (outputs, inputs)}
    if config.get("bias", "linear.bias" in tensors):
        expected["linear.bias"] = (outputs,)
    if has_residual and inputs != outputs:
        expected["residual.weight"] = (outputs, inputs)
    if {key: tuple(tensor.shape) for key, tensor in tensors.items()} != expected:
        raise StartupError(
            f"{path} must hold {expected}, as in_features, out_features, bias and use_residual say"
        )
    weight, bias, residual = map(tensors.get, ("linear.weight", "linear.bias", "residual.weight"))
    assert weight is not None

    def transform(x: Tensor) -> Tensor:
        output = _ACTIVATIONS[name](F.linear(x, weight, bias))
        if has_residual:
            output = output + (x if residual is None else F.linear(x, residual))
        return output

    return _named(config, transform)
