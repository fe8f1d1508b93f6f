"""Reads a JSON file that a person wrote and a flag names. A mistake is reported with its line."""

import difflib
import json
import json.decoder
import json.scanner
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from .config import StartupError

T = TypeVar("T")


class Object(dict[str, Any]):
    """A JSON object that remembers where in the file it began."""

    start = 0


class Mistake(Exception):
    """A fault in the file. Its text begins with the key that it is about, if there is one."""

    def __init__(self, problem: str, within: object = None) -> None:
        super().__init__(problem)
        self.start = within.start if isinstance(within, Object) else 0


def read_json_file(flag: str, path: str, most_bytes: int, take: Callable[[Any], T]) -> T:
    """Return what `take` makes of the value in the file. `take` may raise `Mistake`."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise StartupError(f"{flag} {path} is larger than {most_bytes >> 20} MiB")
        text = data.decode(json.detect_encoding(data)).removeprefix("\ufeff")
    except UnicodeError:
        raise StartupError(f"{flag} {path} is not UTF-8 or UTF-16 text") from None
    except (OSError, ValueError) as error:
        raise StartupError(f"{flag} {path}: {getattr(error, 'strerror', error)}") from None
    text = re.sub(r"\r\n?", "\n", text)
    try:
        return take(_parse(text))
    except json.JSONDecodeError as error:
        place, problem = error.pos, f"this is not JSON: {error.msg}"
    except (RecursionError, ValueError):
        place, problem = 0, "it is nested too deeply, or has too long a number"
    except Mistake as mistake:
        key = re.escape(json.dumps(str(mistake).partition(" ")[0].strip("':")))
        found = re.compile(rf"{key}\s*:").search(text, mistake.start)
        place, problem = found.start() if found else mistake.start, str(mistake)
    line = text.count("\n", 0, place) + 1
    raise StartupError(f"{flag} {path}, line {line}: {problem}")


def _parse(text: str) -> Any:
    def parse_object(place: tuple[str, int], *arguments: Any) -> tuple[Object, int]:
        pairs, end = json.decoder.JSONObject(place, *arguments)  # type: ignore[attr-defined]
        parsed = Object()
        parsed.start = place[1] - 1
        for key, value in pairs:
            if key in parsed:
                raise Mistake(f"{key!r:.80} is given twice", parsed)
            parsed[key] = value
        return parsed, end

    # The scanner that is written in Python lets us see where each object starts.
    decoder: Any = json.JSONDecoder(object_pairs_hook=list)
    decoder.parse_object = parse_object
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def check_version(found: Object, version: int) -> None:
    if type(given := found.get("version")) is not int or given != version:
        raise Mistake(f"version must be {version}, got {given!r:.80}", found)


def check_keys(found: Object, known: list[str]) -> None:
    for key in found:
        if key not in known:
            hint = "".join(
                f"; did you mean {k}?" for k in difflib.get_close_matches(key[:80], known, 1)
            )
            raise Mistake(f"{key!r:.80} is not a known key{hint}", found)
