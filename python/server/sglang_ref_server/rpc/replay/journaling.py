"""Keeps the journal's entry of a replayed Generate or Embed call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ...worker.context import Operation, Prompt
from ...worker.errors import CallError, ErrorKind
from ...worker.scripting.journal import Journal
from ..call_info import call_info
from ..caller import Caller
from .playback import Playback
from .request import Request

_OPERATIONS: dict[str, Operation] = {
    "Generate": "Generate",
    "GenerateStream": "Generate",
    "Embed": "Embed",
}


@contextlib.contextmanager
def journaled(
    journal: Journal | None, request: Request, sent: Sequence[bytes], caller: Caller
) -> Iterator[Callable[[Playback], None]]:
    """Yield a function that makes the entry follow the call's playback, once it has one."""
    operation = _OPERATIONS.get(request.name)
    if journal is None or operation is None or request.kind is None or len(sent) != 1:
        yield lambda _: None
        return
    caller.data, request_id = sent[0], "".join(request.ids[:1])
    # The journal reads the prompt from the bytes later, so nothing is parsed here.
    info = call_info(operation, request_id, request.kind(), caller, _prompt)
    entry = journal.add(info, caller.headers(), None)

    def follow(playback: Playback) -> None:
        playback.on_stall = partial(journal.stall, entry)
        playback.on_end = partial(journal.end, entry)

    try:
        yield follow
    except CallError as error:
        journal.end(entry, "aborted" if error.kind is ErrorKind.ABORTED else "error", error.message)
        raise
    finally:
        journal.end(entry, "deadline" if caller.is_out_of_time() else "cancelled")


def _prompt(message: Any) -> Prompt:
    if hasattr(message, "tokenized"):
        return Prompt(message.tokenized.input_ids, getattr(message, "text", ""))
    if hasattr(message, "token_ids"):  # vllm-native
        return Prompt(message.token_ids.ids, message.text)
    return Prompt(message.input_ids.one.ids, message.text.one)
