"""Where these schemas keep a request's id and its prompt."""

from typing import Any

from ....worker.context import CallInfo, Operation, Prompt
from ... import call_info as general
from ...caller import Caller


def call_info(operation: Operation, message: Any, caller: Caller) -> CallInfo:
    return general.call_info(operation, message.request_id, message, caller, _prompt)


def _prompt(message: Any) -> Prompt:
    return Prompt(message.tokenized.input_ids, getattr(message, "text", ""))
