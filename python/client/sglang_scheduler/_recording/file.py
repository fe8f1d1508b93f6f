"""Reads and writes a recording: JSON Lines, with a header before the calls of each run."""

import dataclasses
import io
import json
import logging
import os
from collections.abc import Iterable, Iterator
from typing import Any

from sglang_scheduler._recording.call import Call, check_times, from_json, to_json

FORMAT, VERSION = "sglang-scheduler-recording", 1
_log = logging.getLogger(__name__)


def header_line(**about: object) -> bytes:
    return _line({"format": FORMAT, "version": VERSION, **about})


def call_line(call: Call, call_id: int | None = None) -> bytes:
    """The lines of one run that share a `call_id` are parts of one call."""
    return _line(({} if call_id is None else {"id": call_id}) | to_json(call))


def _line(value: dict[str, Any]) -> bytes:
    return json.dumps(value).encode() + b"\n"


def write(path: str | os.PathLike[str], calls: Iterable[Call], **about: object) -> None:
    """Replace the file with one run of whole calls. The header gets the keys of `about`."""
    lines = [header_line(**about), *map(call_line, calls)]
    with open(path, "wb") as file:
        file.writelines(lines)


def read(path: str | os.PathLike[str]) -> list[Call]:
    """Return the calls of each run in the order of their start, or else in that of the file.

    A file that is not a recording raises a ValueError with its name, the line and the cause.
    """
    calls: list[Call] = []
    unfinished: dict[float | None, Call] = {}
    run = -1
    for number, line in _values(path):
        if run < 0 or (isinstance(line, dict) and "format" in line):
            check_header(path, line)
            run, unfinished = run + 1, {}
            continue
        try:
            if not isinstance(line, dict):
                raise ValueError("a call must be a JSON object")
            if not isinstance(call_id := line.get("id"), int | float | None):
                raise ValueError("id must be a number")
            call = dataclasses.replace(from_json(line), run=run)
            if call_id in unfinished:
                call = _extend(unfinished.pop(call_id), call)
            else:
                calls.append(call)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        if call_id is not None and call.status is None:
            unfinished[call_id] = call
    if run < 0:
        raise ValueError(f"{path} is not a recording: it has no header")
    return sorted(calls, key=lambda call: (call.run, call.started_at or 0))


def check_header(path: str | os.PathLike[str], header: object) -> None:
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(f"{path} is not a recording: `sglang-scheduler record` makes one")
    if header.get("version") != VERSION:
        raise ValueError(f"{path} has version {header.get('version')!r}, not {VERSION}")


def _extend(call: Call, part: Call) -> Call:
    call.requests += part.requests
    call.replies += part.replies
    call.request_times_s += part.request_times_s
    call.reply_times_s += part.reply_times_s
    call.status, call.details, call.trailers = part.status, part.details, part.trailers
    call.abandoned, call.duration_s = part.abandoned, part.duration_s
    call.truncated |= part.truncated
    check_times(call)
    return call


def _values(path: str | os.PathLike[str]) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value. A first line that is not JSON has the value None."""
    with open(path, "rb") as data:
        text = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), errors="replace")
        lines = ((number, line) for number, line in enumerate(text, 1) if not line.isspace())
        for index, (number, line) in enumerate(lines):
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                if index == 0:
                    yield number, None
                elif line.endswith("\n"):
                    raise ValueError(f"{path}, line {number}: it is not JSON ({error})") from None
                else:  # The recorder was killed as it wrote, or is writing now.
                    _log.warning(
                        "%s ends in the middle of line %d, which is left out", path, number
                    )
