"""Tokenizes a caller's text.

The library cannot be stopped, keeps the interpreter's lock, and ends the process if memory runs
out. So a long text goes to a child process.
"""

from array import array
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text import Tokenizer

from ..backend import LONG_TEXT_CHARS
from ..cancellation import stop_if_cancelled
from ..child import Child

_load = cache(Tokenizer.load)


class TextEncoder:
    """A tokenizer's `encode` that stops when its caller leaves. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, folder: Path) -> None:
        self._tokenizer, self._child = tokenizer, Child(partial(_encode, folder))

    def __call__(self, text: str, *, add_special_tokens: bool = True) -> Sequence[int]:
        stop_if_cancelled()
        if len(text) > LONG_TEXT_CHARS:
            text.encode()  # A script's file may hold a lone surrogate, which is a ValueError.
            if (ids := self._child(text, add_special_tokens)) is not None:
                return ids
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _encode(folder: Path, text: str, add_special_tokens: bool) -> "array[int] | None":
    """Return None if the folder has gone, as when a trainer deletes its old checkpoints."""
    try:
        tokenizer = _load(folder)
    except TokenizerError:
        return None
    return array("I", tokenizer.encode(text, add_special_tokens=add_special_tokens))
