"""Puts a caller's ids in the place of the recorded caller's, and keeps every other byte."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from sglang_scheduler._recording import ids, schemas
from sglang_scheduler._recording.fields import replaced

from .request import Request

# A shorter id, such as "1", could stand in an error's text by chance.
_SHORTEST_IN_TEXT = 8
_MOST_SEARCHED = 16
_TEXT_FIELDS = ("message", "details")
_TEXT_DEPTH = 5  # The deepest is a frame's `meta_info.finish_reason.abort.message`.


class Renaming:
    """Turns one recorded answer into that of a live call. Without an id, a caller gets the old."""

    def __init__(self, recorded: Request, live: Request, protocol: str) -> None:
        self._method, self._live = live.method, live
        self._types = schemas.message_types(live.method, protocol)
        self._new_ids = dict(zip(recorded.ids, live.ids, strict=False))
        pairs = {**self._new_ids, recorded.session_id: live.session_id}
        self._in_text = {
            old: new for old, new in pairs.items() if new and len(old) >= _SHORTEST_IN_TEXT
        }

    def reply(self, data: bytes) -> bytes:
        if self._types is None:
            return data
        descriptor = self._types[1].DESCRIPTOR
        data = ids.renamed_reply(self._method, data, self._request_id)
        if self._live.session_id and (field := descriptor.fields_by_name.get("session_id")):
            data = replaced(data, [field.number], lambda _: self._live.session_id.encode())
        # Few replies quote an id. Searching for each id of a batch would cost more than it saves.
        olds = self._in_text
        if len(olds) > _MOST_SEARCHED or any(old.encode(errors="replace") in data for old in olds):
            for path in _text_paths(descriptor):
                data = replaced(data, path, _on_bytes(self.text))
        return data

    def text(self, text: str) -> str:
        """Rename the ids that an error or a trailer quotes."""
        if not self._in_text:
            return text
        olds = sorted(self._in_text, key=len, reverse=True)
        return re.sub("|".join(map(re.escape, olds)), lambda old: self._in_text[old[0]], text)

    def _request_id(self, old: str) -> str:
        if old in self._new_ids or not old or len(self._live.ids) != 1:
            return self._new_ids.get(old, old)
        # An engine adds a suffix for each sample or prompt, and makes up an id that is missing.
        stem = next(iter(self._new_ids), old)
        return self._live.ids[0] + (old.removeprefix(stem) if old.startswith(stem) else "")


def _on_bytes(change: Callable[[str], str]) -> Callable[[bytes], bytes]:
    errors = "surrogateescape"
    return lambda data: change(data.decode(errors=errors)).encode(errors=errors)


@functools.cache
def _text_paths(descriptor: Any) -> list[tuple[int, ...]]:
    """Return the field numbers that lead to each text for people within a reply."""

    def below(message: Any, path: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
        for field in message.fields if len(path) < _TEXT_DEPTH else ():
            if field.message_type is not None:
                yield from below(field.message_type, (*path, field.number))
            elif field.type == field.TYPE_STRING and field.name in _TEXT_FIELDS:
                yield (*path, field.number)

    return list(below(descriptor, ()))
