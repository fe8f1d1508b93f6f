"""Turns a call's replies into bytes, without building a message for each token."""

from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from ....worker.generation.framing import Reply


class Serialiser:
    """Serialises one call's replies, for a protocol whose responses have a `chunk`.

    Most chunks differ from their sample's last only in the token and the count. That message is
    kept and changed in place, which takes a fraction of the time and gives the same bytes.
    """

    def __init__(self, encode: Callable[[Reply], Message]) -> None:
        self._encode = encode
        # A sample's index gives the counts that its kept message has, and that message's parts.
        self._kept: dict[int, tuple[tuple[int, int], Message, Any, Any]] = {}

    def serialise(self, reply: Reply) -> bytes:
        update, tokens = reply.update, reply.tokens
        has_more = reply.has_prompt_scores or reply.vectors or update.request.logprobs
        if has_more or len(tokens) != 1 or reply.output is not None:
            return self._encode(reply).SerializeToString()
        counts, kept = (update.cached_tokens, update.reasoning_tokens), self._kept.get(reply.index)
        if kept is not None and kept[0] == counts:
            _, response, chunk, token_ids = kept
            token_ids[0], chunk.completion_tokens = tokens[0].token_id, reply.completion_tokens
        else:
            response = self._encode(reply)
            chunk = response.chunk  # type: ignore[attr-defined]
            self._kept[reply.index] = counts, response, chunk, chunk.token_ids
        return response.SerializeToString()
