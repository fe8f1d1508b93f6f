"""Reads text and JSON Lines, as people save them."""

import io
import json
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

_UNDECODED = re.compile("[\udc80-\udcff]")  # surrogateescape turns a bad byte into one of these.
# Joined files have a BOM midway, and some Windows tools end a file with Ctrl-Z.
_PADDING = "\ufeff\x1a \t\n\u00a0"


def read_stdin() -> str:
    """Read all of standard input, without the line end that `echo` and editors add."""
    data = sys.stdin.buffer.read()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise ValueError(f"standard input is not UTF-8 or UTF-16: {error}") from error
    return text.replace("\r\n", "\n").removesuffix("\n")


def numbered_lines(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, from the file's start, numbered as in an editor."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    lines = io.TextIOWrapper(file, encoding, "surrogateescape")
    try:
        for number, line in enumerate(lines, start=1):
            if text := line.strip(_PADDING):
                yield number, text
    except UnicodeError as error:
        raise ValueError(f"the input starts as {encoding}, but is not: {error}") from error
    finally:
        lines.detach()  # Otherwise the wrapper would close the file.


def parse_object(line: str) -> dict[str, Any]:
    if _UNDECODED.search(line):
        raise ValueError("it is not UTF-8; save the file as UTF-8")
    try:
        value = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not one JSON object on one line ({error.msg}: column {error.colno})"
        ) from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(value, dict):
        raise ValueError('each line must be one JSON object, such as {"prompt": "Hello"}')
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, each in pairs:
        if key in value:
            raise ValueError(f"it has the key {key!r} twice")
        value[key] = each
    return value
