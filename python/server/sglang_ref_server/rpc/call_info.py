"""What rules and the journal see of a Generate or Embed message."""

import json
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from ..worker.context import CallInfo, Operation, Prompt
from .caller import Caller

M = TypeVar("M", bound=Message)


def call_info(
    operation: Operation,
    request_id: str,
    message: M,
    caller: Caller,
    prompt_of: Callable[[M], Prompt],
) -> CallInfo:
    """The journal keeps `prompt_of`, so that function must not hold on to the message."""
    return CallInfo(
        operation=operation,
        request_id=request_id,
        prompt=prompt_of(message),
        data=caller.data,
        read=partial(_read, type(message), prompt_of),
    )


def _read(
    message_type: type[M], prompt_of: Callable[[M], Prompt], data: bytes
) -> tuple[Prompt, str]:
    message = message_type.FromString(data)
    try:
        text = json.dumps(json_format.MessageToDict(message, preserving_proto_field_name=True))
    except (ValueError, RecursionError, json_format.Error):  # A Struct may hold NaN, for one.
        text = ""
    return prompt_of(message), text
