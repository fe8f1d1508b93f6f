"""A request that is a turn of a session."""

import dataclasses
from collections.abc import Mapping

from sglang_scheduler import _checks
from sglang_scheduler._input.request import Request, Turn, parse_request
from sglang_scheduler.types import GenerateResult


def parse_turn(
    session_id: str, prompt: object, options: Mapping[str, object], *, stream: bool
) -> Request:
    rest = dict(options)
    after, offset = rest.pop("after", None), rest.pop("offset", None)
    if isinstance(after, GenerateResult):
        after = after.request_id
    if not isinstance(after, str | None):
        raise TypeError(f"after must be a result or its request_id, got {type(after).__name__}")
    turn = Turn(
        session_id=session_id,
        after=None if after is None else _checks.check_text("after", after),
        offset=None if offset is None else _checks.integer(-(2**31))("offset", offset),
        drop_previous_output=_checks.flag(
            "drop_previous_output", rest.pop("drop_previous_output", False)
        ),
    )
    if turn.offset == 0:  # The servers would keep the whole history.
        raise ValueError("offset must not be 0; to keep no history, leave out after")
    if after is None and (turn.offset or turn.drop_previous_output):
        raise ValueError(f"{'offset' if turn.offset else 'drop_previous_output'} needs after")
    request = parse_request(prompt, rest, stream=stream)
    if request.n != 1:
        raise ValueError(f"n must be 1 in a session, got {request.n}; send a turn for each sample")
    if request.prompt_logprobs:
        raise ValueError("prompt_logprobs needs the whole prompt, so a session cannot take it")
    # An empty text kills SGLang, and an empty list of ids does not.
    return dataclasses.replace(request, prompt=request.prompt or (), turn=turn)
