"""Reads `--script FILE`. docs/guides/testing.md describes the format."""

import dataclasses
import difflib
import json
import json.decoder
import json.scanner
import os
import re
from collections.abc import Callable
from typing import Any

from sglang_scheduler.script import Rule

from ...config import StartupError

VERSION = 1
_KEYS = [field.name for field in dataclasses.fields(Rule)]


class _Object(dict[str, Any]):
    """A JSON object that remembers where in the file it began."""

    start = 0


class _Mistake(Exception):
    """A fault in the file. Its text begins with the key that it is about, if there is one."""

    def __init__(self, problem: str, within: object = None) -> None:
        super().__init__(problem)
        self.start = within.start if isinstance(within, _Object) else 0


def read_script(path: str, most_bytes: int, add: Callable[[Rule], None]) -> None:
    """`add` raises ValueError for a rule that this server cannot follow."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise StartupError(f"--script {path} is larger than {most_bytes >> 20} MiB")
        text = data.decode(json.detect_encoding(data)).removeprefix("\ufeff")
    except UnicodeError:
        raise StartupError(f"--script {path} is not UTF-8 or UTF-16 text") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"--script {path}: {getattr(error, 'strerror', error)}") from None
    text = re.sub(r"\r\n?", "\n", text)
    try:
        return _add_rules(_parse(text), add)
    except json.JSONDecodeError as error:
        place, problem = error.pos, f"this is not JSON: {error.msg}"
    except (RecursionError, ValueError):
        place, problem = 0, "it is nested too deeply, or has too long a number"
    except _Mistake as mistake:
        key = re.escape(json.dumps(str(mistake).partition(" ")[0].strip("':")))
        found = re.compile(rf"{key}\s*:").search(text, mistake.start)
        place, problem = found.start() if found else mistake.start, str(mistake)
    line = text.count("\n", 0, place) + 1
    raise StartupError(f"--script {path}, line {line}: {problem}")


def _parse(text: str) -> Any:
    def parse_object(place: tuple[str, int], *arguments: Any) -> tuple[_Object, int]:
        pairs, end = json.decoder.JSONObject(place, *arguments)  # type: ignore[attr-defined]
        parsed = _Object()
        parsed.start = place[1] - 1
        for key, value in pairs:
            if key in parsed:
                raise _Mistake(f"{key!r:.80} is given twice", parsed)
            parsed[key] = value
        return parsed, end

    # The scanner that is written in Python lets us see where each object starts.
    decoder: Any = json.JSONDecoder(object_pairs_hook=list)
    decoder.parse_object = parse_object
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def _add_rules(script: Any, add: Callable[[Rule], None]) -> None:
    if not isinstance(script, _Object):
        raise _Mistake(f'it must be an object like {{"version": {VERSION}, "rules": [...]}}')
    if type(version := script.get("version")) is not int or version != VERSION:
        raise _Mistake(f"version must be {VERSION}, got {version!r:.80}", script)
    _check_keys(script, ["version", "rules"])
    entries = script.get("rules")
    if not (isinstance(entries, list) and all(isinstance(each, _Object) for each in entries)):
        raise _Mistake("rules must be a list of objects", script)
    for entry in entries:
        _check_keys(entry, _KEYS)
        try:
            add(Rule(**{key: value for key, value in entry.items() if value is not None}))
        except (TypeError, ValueError) as error:
            raise _Mistake(str(error), entry) from None


def _check_keys(found: _Object, known: list[str]) -> None:
    for key in found:
        if key not in known:
            hint = "".join(
                f"; did you mean {k}?" for k in difflib.get_close_matches(key[:80], known, 1)
            )
            raise _Mistake(f"{key!r:.80} is not a known key{hint}", found)
