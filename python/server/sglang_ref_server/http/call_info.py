"""What rules and the journal see of a JSON body."""

import json
from collections.abc import Callable
from functools import partial

from ..worker.context import CallInfo, Operation, Prompt
from .fields import Fields
from .route import Call

_ID_BYTES = 40  # A Python integer and its place in a list take this much.


def call_info(
    operation: Operation,
    request_id: str,
    call: Call,
    prompt: Prompt,
    prompt_of: Callable[[Fields], Prompt] | None = None,
) -> CallInfo:
    """The journal keeps the body's bytes, and `prompt_of` finds the prompt in them again.

    That function must not hold on to the body. Without one the journal keeps the prompt itself,
    which suits a prompt that was rendered from a chat.
    """
    read = partial(_read, prompt_of) if prompt_of else partial(_read_beside, prompt)
    return CallInfo(
        operation=operation,
        request_id=request_id,
        prompt=prompt,
        data=call.data,
        read=read,
        read_bytes=0 if prompt_of else _ID_BYTES * len(prompt.ids) + len(prompt.text),
    )


def _read(prompt_of: Callable[[Fields], Prompt], data: bytes) -> tuple[Prompt, str]:
    return prompt_of(Fields(json.loads(data))), data.decode()


def _read_beside(prompt: Prompt, data: bytes) -> tuple[Prompt, str]:
    return prompt, data.decode()
