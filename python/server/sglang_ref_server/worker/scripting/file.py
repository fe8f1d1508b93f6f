"""Reads `--script FILE`. docs/guides/testing.md describes the format."""

import dataclasses
from collections.abc import Callable
from typing import Any

from sglang_scheduler.script import Rule

from ...json_file import Mistake, Object, check_keys, check_version, read_json_file

VERSION = 1
_KEYS = [field.name for field in dataclasses.fields(Rule)]


def read_script(path: str, most_bytes: int, add: Callable[[Rule], None]) -> None:
    """`add` raises ValueError for a rule that this server cannot follow."""
    read_json_file("--script", path, most_bytes, lambda script: _add_rules(script, add))


def _add_rules(script: Any, add: Callable[[Rule], None]) -> None:
    if not isinstance(script, Object):
        raise Mistake(f'it must be an object like {{"version": {VERSION}, "rules": [...]}}')
    check_version(script, VERSION)
    check_keys(script, ["version", "rules"])
    entries = script.get("rules")
    if not (isinstance(entries, list) and all(isinstance(each, Object) for each in entries)):
        raise Mistake("rules must be a list of objects", script)
    for entry in entries:
        check_keys(entry, _KEYS)
        try:
            add(Rule(**{key: value for key, value in entry.items() if value is not None}))
        except (TypeError, ValueError) as error:
            raise Mistake(str(error), entry) from None
