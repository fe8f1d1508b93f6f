"""Marks the special tokens in a text, so that they are encoded as ordinary characters."""

import re
from collections.abc import Mapping
from typing import Any

# Unicode reserves these two noncharacters for a program's internal use. Go has the same mark.
MARK = "\ufdd0\ufdef"


class Escaper:
    """Puts the mark after the first character of each special token. It never changes."""

    def __init__(self, spec: Mapping[str, Any]) -> None:
        self._tokens = {t["content"] for t in spec["added_tokens"] if t.get("special")} - {""}
        self._lengths = {len(token) for token in self._tokens}
        self._starts = re.compile("|".join({re.escape(t[0]) for t in self._tokens}) or "(?!)")

    def escape(self, text: str) -> str:
        return self._starts.sub(self._marked, text)

    def _marked(self, start: re.Match[str]) -> str:
        if start[0] in self._tokens:
            return "\ufffd"
        text, at = start.string, start.start()
        is_token = any(text[at : at + length] in self._tokens for length in self._lengths)
        return start[0] + MARK * is_token


def dropping_marks(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tokenizer.json that removes the marks, once it has looked for special tokens."""
    added, normalizer, pattern = spec["added_tokens"], spec.get("normalizer"), {"String": MARK}
    if normalizer and any(token.get("special") and token.get("normalized") for token in added):
        # Such a token is sought in the normalized text, so the mark must last until then.
        split = {"type": "Split", "pattern": pattern, "behavior": "Removed", "invert": False}
        steps = list(filter(None, [split, spec.get("pre_tokenizer")]))
        return {**spec, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    steps = list(filter(None, [{"type": "Replace", "pattern": pattern, "content": ""}, normalizer]))
    return {
        **spec,
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "added_tokens": [t | {"normalized": False} if t.get("special") else t for t in added],
    }
