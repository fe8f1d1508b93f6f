"""PEFT's adapter_config.json. docs/reference/model-files.md says what becomes of each key."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from ..backend import InputError

_log = logging.getLogger(__name__)

_FILE = "adapter_config.json"
_HONOURED = (
    *("peft_type", "init_lora_weights", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
# These settings are refused, because each changes the arithmetic or the base model itself.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication", "arrow_config"),
    *("alora_invocation_tokens", "target_parameters", "kasa_config"),
)
# These act only through tensors of their own, and any tensor but LoRA's is refused.
_WITH_TENSORS = ("bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying")
# These describe the adapter, or matter only while it is made or trained.
_INERT = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_config", "megatron_core"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "monteclora_config", "qalora_group_size", "runtime_config"),
)
KNOWN_KEYS = frozenset((*_HONOURED, *_VARIANTS, *_WITH_TENSORS, *_INERT))
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica")


def check_settings(settings: Mapping[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise InputError(f"{_FILE}: peft_type must be LORA, got {kind!r:.80}")
    for key in _VARIANTS:
        # An empty object turns a variant on, with its defaults.
        if settings.get(key) or (key == "kasa_config" and settings.get(key) == {}):
            raise InputError(f"{_FILE}: {key} is set, but only plain LoRA is served")
    if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise InputError(
            f"{_FILE}: init_lora_weights {start!r:.80} changes the base model; "
            "have PEFT save the adapter as plain LoRA"
        )
    if unknown := [key for key, value in settings.items() if value and key not in KNOWN_KEYS]:
        _log.warning("%s has keys that are unknown, and not applied: %.300r", _FILE, unknown)


def check_targeted(settings: Mapping[str, Any], layer: str) -> None:
    """Refuse tensors for a layer that the settings leave out, since PEFT would drop them."""
    try:
        key = _excluded_by(settings, layer)
    except (TypeError, re.error):
        raise InputError(
            f"{_FILE}: target_modules, exclude_modules, layers_pattern and layers_to_transform "
            "must hold names, patterns and layer numbers"
        ) from None
    if key:
        raise InputError(f"{_FILE}: {key} leaves out {layer}, but the adapter has tensors for it")


def _excluded_by(settings: Mapping[str, Any], layer: str) -> str | None:
    excluded, targets = settings.get("exclude_modules"), settings.get("target_modules")
    if excluded and _selects(excluded, layer):
        return "exclude_modules"
    if not targets or str(targets).lower() == "all-linear":
        return None
    if not _selects(targets, layer):
        return "target_modules"
    numbers = settings.get("layers_to_transform")
    # The numbers narrow down only a list of names' endings.
    if numbers in (None, []) or isinstance(targets, str) or layer in targets:
        return None
    lists = settings.get("layers_pattern") or [r"[^.]*"]
    for name in [lists] if isinstance(lists, str) else lists:
        if found := re.search(rf"(?:^|\.){name}\.(?P<number>\d+)\.", layer):
            if int(found["number"]) in (numbers if isinstance(numbers, list) else [numbers]):
                return None
            break
    return "layers_to_transform"


def _selects(names: Any, layer: str) -> bool:
    """A string is a regex for the whole name, and a list holds endings."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, layer))
    return any(f".{layer}".endswith(f".{name}") for name in names)


def layer_setting(settings: Mapping[str, Any], key: str, overrides: str, layer: str) -> float:
    """Read a layer's rank or alpha as PEFT does: the first pattern wins, and the default is 8."""
    try:
        patterns = (settings.get(overrides) or {}).items()
        found = (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", layer))
        value = next(found, settings.get(key, 8))
    except (AttributeError, re.error):
        raise InputError(f"{_FILE}: {overrides} must map patterns to numbers") from None
    if not isinstance(value, int | float) or not abs(value) < 1e9:
        raise InputError(f"{_FILE}: {key} must be a number, got {value!r:.80}")
    return value
