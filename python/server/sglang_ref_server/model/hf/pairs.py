"""Tokenizes a cross-encoder's pair of texts, as transformers does."""

import threading
from functools import partial
from pathlib import Path
from typing import Any

from ...backend import LONG_TEXT_CHARS, Ids
from ...child import Child
from .loading import load_tokenizer


class PairTokenizer:
    """Loads the tokenizer at its first use. Any thread may call it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._loaded: tuple[Any, Child[tuple[Ids, Ids]]] | None = None

    def __call__(self, first: str, second: str) -> tuple[Ids, Ids]:
        with self._lock:
            if self._loaded is None:
                tokenizer = load_tokenizer(self._folder)
                self._loaded = tokenizer, Child(partial(_tokenize, tokenizer))
            tokenizer, child = self._loaded
            if len(first) + len(second) <= LONG_TEXT_CHARS:
                return _tokenize(tokenizer, first, second)
        return child(first, second)


def _tokenize(tokenizer: Any, first: str, second: str) -> tuple[Ids, Ids]:
    encoded = tokenizer([first], [second], padding=False, truncation=False)
    return tuple(encoded["input_ids"][0]), tuple(encoded.get("token_type_ids", [()])[0])
