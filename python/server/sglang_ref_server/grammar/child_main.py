"""The program of a child process, which compiles where the server can kill it.

Each message is a line of JSON. The first gives the vocabulary, and each later one calls a method
of `_Host`. A result other than None is sent back.
"""

import base64
import contextlib
import json
import os
import resource
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

from ..memory import return_to_system
from . import cost, matcher, schema
from .lark import GrammarError
from .source import Kind, is_translated, translate

MEMORY_BYTES = 2 << 30
COPIES_BYTES = 1 << 30  # This much of that memory is for the samples' copies of the matcher.
START = 0  # The position before the first token has this number.
_STACK_BYTES = 512 << 20
# A light grammar may be compiled again in the server. It takes at most this much.
_LIGHT_CPU_S, _LIGHT_BYTES, _LIGHT_COPY_BYTES = 0.25, 32 << 20, 2 << 20


class _Host:
    """Keeps the latest grammar's positions by their numbers. One thread uses it."""

    def __init__(self, tokens: list[str], specials: list[int], ends: list[int]) -> None:
        spellings = [token.encode("latin-1") for token in tokens]
        self._vocabulary = matcher.Vocabulary(spellings, specials, ends)
        self._vocabulary.form(frozenset())
        self._positions: dict[int, matcher.MatcherPosition] = {}
        self._copy_bytes = 0
        self._idle_bytes = _resident_bytes()

    def compile(self, kind: Kind, text: str) -> dict[str, Any]:
        self._positions.clear()
        try:
            with schema.accounted() as work:
                source, literals = translate(kind, text, self._vocabulary)
            spelled, before = self._vocabulary.spelled_in(literals), _resident_bytes()
            form = self._vocabulary.form(spelled)
            if spelled:
                self._idle_bytes += _resident_bytes() - before
            started = time.thread_time()
            start = self._positions[START] = matcher.build(form, source)
        except GrammarError as error:
            is_clean = _resident_bytes() - self._idle_bytes <= _LIGHT_BYTES
            return {"error": str(error), "is_clean": is_clean}
        spent_s, resident = time.thread_time() - started, _resident_bytes()
        copy = start.copy()
        self._copy_bytes = max(_resident_bytes() - resident, 0)
        del copy
        grown = max(resident - self._idle_bytes, 0)
        is_light = (
            spent_s <= _LIGHT_CPU_S
            and grown <= _LIGHT_BYTES
            and self._copy_bytes <= _LIGHT_COPY_BYTES
            and is_translated(kind)
            and cost.has_short_steps(source)
        )
        return {
            "light": is_light and {"source": source, "spelled": sorted(spelled), "bytes": grown},
            "bytes": resident,
            "unenforced": work.unenforced,
            "copy_bytes": self._copy_bytes,
            **_describe(start),
        }

    def copy(self, number: int, original: int) -> None:
        # Running out of memory would fail every sample here, and not only the newest.
        if original in self._positions and len(self._positions) * self._copy_bytes <= COPIES_BYTES:
            self._positions[number] = self._positions[original].copy()

    def advance(self, number: int, token_id: int) -> dict[str, Any]:
        if (position := self._positions.get(number)) is None:
            return {"problem": f"the constraint's samples take over {COPIES_BYTES >> 20} MiB"}
        return {"problem": position.advance(token_id), **_describe(position)}

    def drop(self, number: int) -> None:
        self._positions.pop(number, None)


def _describe(position: matcher.Position) -> dict[str, Any]:
    allowed = base64.b64encode(position.allowed).decode()
    return {"allowed": allowed, "must_end": position.must_end, "ended": position.ended}


def _resident_bytes() -> int:
    return_to_system()
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    except FileNotFoundError:  # macOS tells only the peak, in bytes.
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _serve(connection: socket.socket) -> None:
    try:
        lines = connection.makefile("rb")
        host = _Host(*json.loads(lines.readline()))
        connection.sendall(b"{}\n")
        for line in lines:
            method, *arguments = json.loads(line)
            if (result := getattr(host, method)(*arguments)) is not None:
                connection.sendall(json.dumps(result).encode() + b"\n")
    except MemoryError:
        os.abort()  # llguidance ends this way too.
    except ConnectionError:
        pass  # The server has gone.
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(1)


def main(descriptor: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or soft > MEMORY_BYTES + _STACK_BYTES:
        with contextlib.suppress(ValueError):  # macOS may refuse.
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES + _STACK_BYTES, hard))
    with matcher.stack_of(_STACK_BYTES):
        threading.Thread(target=_serve, args=[socket.socket(fileno=descriptor)]).start()
    sys.stdin.read()  # The server writes nothing here, so this returns when it lets go of us.
    os._exit(0)
