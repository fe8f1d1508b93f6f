"""OpenSession and CloseSession, and the part of a GenerateRequest that makes it a turn."""

import json

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...front_end.session_params import turn_params
from ...worker import checks, limits
from ...worker.context import Prompt
from ...worker.errors import invalid
from ...worker.generation.params import TurnParams
from ...worker.worker import Worker

# This holds two names with every character escaped. Each prompt of a batch parses the text anew.
_MOST_CHARS = 32 * limits.NAME_CHARS


async def open_session(worker: Worker, message: pb.OpenSessionRequest) -> pb.OpenSessionResponse:
    session_id = worker.sessions.open(
        message.session_id if message.HasField("session_id") else None,
        is_streaming=message.streaming,
        timeout_s=message.timeout if message.HasField("timeout") else None,
    )
    return pb.OpenSessionResponse(session_id=session_id)


async def close_session(worker: Worker, message: pb.CloseSessionRequest) -> pb.CloseSessionResponse:
    worker.sessions.close(message.session_id)
    return pb.CloseSessionResponse()


def turn_of(message: pb.GenerateRequest, prompt: Prompt) -> TurnParams | None:
    if not (text := message.session_params):
        return None
    if not (prompt.ids or prompt.text):  # The engine lets a history do for it only over HTTP.
        raise invalid("text, input_ids", "the prompt is empty")
    checks.count("session_params", len(text), _MOST_CHARS, "characters")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        raise invalid("session_params", "is not valid JSON, or nests too deeply") from None
    return turn_params(value, has_session_id=bool(message.session_id))
