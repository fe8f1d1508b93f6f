"""What rules and the journal see of a Generate or Embed message."""

import json
from functools import partial
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from ....worker.context import CallInfo, Operation, Prompt
from ...caller import Caller


def call_info(operation: Operation, message: Any, caller: Caller) -> CallInfo:
    return CallInfo(
        operation=operation,
        request_id=message.request_id,
        prompt=_prompt(message),
        data=caller.data,
        read=partial(_read, type(message)),
    )


def _prompt(message: Any) -> Prompt:
    return Prompt(message.tokenized.input_ids, getattr(message, "text", ""))


def _read(message_type: type[Message], data: bytes) -> tuple[Prompt, str]:
    message = message_type.FromString(data)
    try:
        text = json.dumps(json_format.MessageToDict(message, preserving_proto_field_name=True))
    except (ValueError, RecursionError, json_format.Error):  # A Struct may hold NaN, for one.
        text = ""
    return _prompt(message), text
