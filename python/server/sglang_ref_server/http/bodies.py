"""Reads callers' JSON, as strictly as SGLang's own library."""

from array import array
from itertools import accumulate
from typing import Any

import msgspec

from ..worker import limits
from ..worker.errors import CallError, invalid
from .errors import Malformed

_FILLING = bytes(set(range(256)) - set(b'"[]{},:'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, these are 1 and -1.


def decode(data: bytes) -> Any:
    """Refuse NaN, the infinities, lone surrogates and a byte order mark."""
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError as error:
        raise _refusal(f"is not valid JSON: {error}") from None
    except ValueError:
        raise _refusal("is not valid UTF-8, or has too long a number") from None


class Gauge:
    """Measures a JSON text piece by piece, and refuses it as soon as it passes a limit.

    Parsing holds the interpreter's lock on any thread, and `[]` takes thirty times its bytes. So
    the number of bytes alone bounds neither well enough.
    """

    def __init__(self) -> None:
        self._commas = self._parts = self._depth = 0
        self._is_in_string = self._is_escaping = False

    def add(self, piece: bytes) -> None:
        marks = self._marks(piece)
        steps = array("b", marks.translate(_STEPS, b",:"))
        opened = steps.count(1)
        self._commas += marks.count(b",")
        self._parts += opened + marks.count(b":")
        if self._commas >= limits.JSON_VALUES:
            raise _refusal(f"has over {limits.JSON_VALUES} values, which is the limit")
        if self._parts > limits.JSON_PARTS:
            parts = "lists, objects and members"
            raise _refusal(f"has over {limits.JSON_PARTS} {parts}, which is the limit")
        depths = list(accumulate(steps, initial=self._depth))
        if max(depths) > limits.JSON_DEPTH:
            raise _refusal(f"nests over {limits.JSON_DEPTH} deep, which is the limit")
        self._depth = depths[-1]

    def _marks(self, piece: bytes) -> bytes:
        """Return the punctuation that lies outside of strings."""
        piece = (b"\\" * self._is_escaping + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._is_escaping = piece.endswith(b"\\")
        runs = piece.translate(None, _FILLING).split(b'"')
        outside = runs[self._is_in_string :: 2]
        self._is_in_string ^= len(runs) % 2 == 0
        return b"".join(outside)


def _refusal(problem: str) -> CallError:
    return invalid("body", problem, Malformed)
