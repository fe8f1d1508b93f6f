"""Turns a call's replies into bytes, without building a message for each token."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from google.protobuf.message import Message

from ....worker.generation.framing import Reply


class Serialiser:
    """Serialises one call's replies, for a protocol whose responses have a `chunk`.

    A streak's chunks differ from each other only in the token and the count. One message is kept
    and changed in place, which takes a fraction of the time and gives the same bytes.
    """

    def __init__(self, encode: Callable[[Reply], Message]) -> None:
        self._encode = encode
        # A sample's index gives its kept message and that message's parts.
        self._kept: dict[int, tuple[Message, Any, Any]] = {}

    def serialise(self, reply: Reply) -> list[bytes]:
        index = reply.update.index
        if not reply.streak_counts:
            self._kept.pop(index, None)  # The streaks that follow have this update's counts.
            return [self._encode(reply).SerializeToString()]
        if index not in self._kept:
            first: Any = self._encode(replace(reply, tokens=reply.tokens[:1]))
            self._kept[index] = first, first.chunk, first.chunk.token_ids
        response, chunk, token_ids = self._kept[index]
        messages = []
        for token, count in zip(reply.tokens, reply.streak_counts, strict=True):
            token_ids[0], chunk.completion_tokens = token.token_id, count
            messages.append(response.SerializeToString())
        return messages
