"""Reads `--sim-profile FILE`, and joins it with the other flags."""

import dataclasses
import json
import logging
from collections.abc import Collection
from typing import Any

from sglang_scheduler._timing_profile import VERSION, Profile

from .config import ServerConfig, StartupError
from .json_file import Mistake, Object, check_keys, check_version, read_json_file
from .worker import limits

_log = logging.getLogger(__name__)
_KEYS = ["version", *(field.name for field in dataclasses.fields(Profile))]


def with_profile(config: ServerConfig, typed: Collection[str]) -> ServerConfig:
    """Add the file's terms and settings to the config. `typed` names the flags that were given.

    A flag for a setting wins over the file, so that one profile can try several settings.
    """
    assert config.sim_profile is not None
    for name in ("sim_prefill_ms", "sim_decode_ms"):
        if name in typed:
            raise StartupError(
                f"--sim-profile and {_flag(name)} both set a step's time; drop the flag, "
                "and edit the profile instead"
            )
    profile = read_json_file("--sim-profile", config.sim_profile, limits.PROFILE_BYTES, _profile)
    settings: dict[str, Any] = {}
    for name, value in profile.settings.items():
        rivals = (name, "sim_memory_gb") if name == "max_total_tokens" else (name,)
        if winner := next((each for each in rivals if each in typed), None):
            _log.info("%s replaces the profile's %s of %s", _flag(winner), name, value)
        else:
            settings[name] = value
    return dataclasses.replace(config, step_times=profile, **settings)


def name_its_settings(message: str, config: ServerConfig) -> str:
    """An error may name a flag that the user never gave, because the file has set it."""
    settings = config.step_times.settings if config.step_times else {}
    return message + "".join(
        f"; --sim-profile sets {name} to {json.dumps(value)}"
        for name, value in settings.items()
        if _flag(name) in message and getattr(config, name) == value
    )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _profile(found: Any) -> Profile:
    if not isinstance(found, Object):
        raise Mistake(f'it must be an object like {{"version": {VERSION}, "base_ms": 20}}')
    check_version(found, VERSION)
    check_keys(found, _KEYS)
    values: dict[str, Any] = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in found.items()
        if key != "version" and value is not None
    }
    try:
        return Profile(**values)
    except ValueError as error:
        raise Mistake(str(error), found) from None
