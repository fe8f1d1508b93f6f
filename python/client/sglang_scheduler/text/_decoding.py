"""Token to bytes, and bytes to whole characters.

The `tokenizers` library's stream decoder stalls on invalid bytes and cannot be flushed, so the
"decoder" entry of tokenizer.json is interpreted here, a token at a time.
"""

import codecs
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

# Byte-level BPE spells printable Latin-1 bytes as themselves, and the rest from U+0100 up.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MOST_UNFINISHED_BYTES = 3
_WORDPIECE_GLUED = (".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re")


class Spelling:
    """Gives the bytes that each token adds in the middle of a text.

    It never changes, so threads may share it. It raises ValueError for an unknown decoder.
    """

    def __init__(self, decoder: Mapping[str, Any] | None) -> None:
        self.padding = b""
        """The tokenizer puts this before a text's first word, and a whole decode takes it off."""
        self._replacements: list[tuple[str, str]] = []
        self._byte_level = self._byte_fallback = self._fused = False
        self._subword_prefix: str | None = None
        if decoder is None:
            # The library then joins tokens with spaces.
            self.padding = b" "
            self._word_start = " "
            return
        self._word_start = ""
        for step in _steps(decoder):
            self._add(step)

    def _add(self, step: Mapping[str, Any]) -> None:
        match step:
            case {"type": "ByteLevel"}:
                self._byte_level = True
            case {"type": "ByteFallback"}:
                self._byte_fallback = True
            case {"type": "Fuse"}:
                self._fused = True
            case {"type": "Replace", "pattern": {"String": str(old)}, "content": str(new)}:
                self._replacements.append((old, new))
            case {"type": "Strip", "content": str(char), "start": 0 | 1, "stop": 0} if self._fused:
                self.padding = char.encode() * step["start"]
            case {"type": "Metaspace", "replacement": str(marker)}:
                self._replacements.append((marker, " "))
                if step.get("prepend_scheme") != "never" and step.get("add_prefix_space", True):
                    self.padding = b" "
            case {"type": "WordPiece", "prefix": str(prefix)}:
                self.padding, self._word_start, self._subword_prefix = b" ", " ", prefix
                if step.get("cleanup"):
                    self._replacements += [(f" {tail}", tail) for tail in _WORDPIECE_GLUED]
            case _:
                raise ValueError(f"its decoder {step} is not supported")

    def spell(self, token: str, *, added: bool) -> bytes:
        """Added tokens are stored as plain text, not in the byte-level alphabet."""
        if self._subword_prefix and token.startswith(self._subword_prefix):
            token = token.removeprefix(self._subword_prefix)
        else:
            token = self._word_start + token
        for old, new in self._replacements:
            token = token.replace(old, new)
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if self._byte_level and not added and all(char in _BYTE_OF_CHAR for char in token):
            return bytes(_BYTE_OF_CHAR[char] for char in token)
        return token.encode()


def _steps(decoder: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    match decoder:
        case {"type": "Sequence", "decoders": list(inner)}:
            for step in inner:
                yield from _steps(step)
        case _:
            yield decoder


class IncrementalDecoder:
    """Decodes a continuation a token at a time. `Tokenizer.decoder` makes one.

    It keeps the bytes of an unfinished character, so one thread uses it at a time.
    """

    def __init__(
        self,
        token_bytes: Callable[[int], bytes],
        skipped_ids: Collection[int],
        *,
        after: Sequence[int] = (),
    ) -> None:
        self._token_bytes = token_bytes
        self._skipped_ids = skipped_ids
        last_ids = map(int, after[-_MOST_UNFINISHED_BYTES:])
        tail = b"".join(token_bytes(i) for i in last_ids if i not in skipped_ids)
        self._unfinished = tail[codecs.utf_8_decode(tail, "replace", False)[1] :]
        self._is_from_prompt = bool(self._unfinished)

    def push(self, token_id: int) -> str:
        """Return the characters that this token completes. Invalid bytes become U+FFFD."""
        if token_id in self._skipped_ids:
            return ""
        data = self._token_bytes(token_id)
        if self._unfinished:
            data = self._joined(data)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """Return U+FFFD if a character is unfinished, and start afresh."""
        own = b"" if self._is_from_prompt else self._unfinished
        self._unfinished, self._is_from_prompt = b"", False
        return own.decode(errors="replace")

    def _joined(self, data: bytes) -> bytes:
        """If the output does not go on with the prompt's character, those bytes are not ours."""
        if self._is_from_prompt and data:
            self._is_from_prompt = False
            if len((self._unfinished + data[:1]).decode(errors="replace")) > 1:
                return data
        return self._unfinished + data
