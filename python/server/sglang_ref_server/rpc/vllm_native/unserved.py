"""The request fields that have no effect here."""

from collections.abc import Iterator

from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from ...worker import limits
from ...worker.errors import invalid
from .dialects import Dialect

_NO_BUDGET = -1


def ignored_fields(message: pb.GenerateRequest, dialect: Dialect) -> Iterator[str]:
    """Yield each field that is set and may pass, and refuse one that would change the answer."""
    for field, reason in _unserved(message, dialect):
        if not dialect.ignores_unserved:
            raise invalid(field, reason)
        yield field
    if any(key != "video" for key in message.media_io_kwargs.fields):
        raise invalid("media_io_kwargs", "may have only the key video")
    wanted, media = message.response, message.media[: limits.IMAGES]
    gate = message.engine_reasoning_gate
    hints = {
        "session_id": message.session_id,
        "kv_hints": message.kv_hints.ListFields(),
        "media_io_kwargs": message.media_io_kwargs.fields,
        "media.mime_type": any(item.mime_type for item in media),
        "media.uuid": any(item.uuid for item in media),
        "kv.ec_transfer_params": message.kv.ec_transfer_params.fields,
        "engine_reasoning_gate.chat_template_kwargs": gate.chat_template_kwargs.fields,
        "response.output_candidates": (
            wanted.output_candidates.WhichOneof("select") and not wanted.output_logprobs
        ),
        "response.prompt_candidates": (
            wanted.prompt_candidates.WhichOneof("select") and not wanted.prompt_logprobs
        ),
    }
    yield from (field for field, is_given in hints.items() if is_given)


def is_reasoning(message: pb.GenerateRequest) -> bool:
    gate = message.engine_reasoning_gate
    return gate.HasField("reasoning_ended") and not gate.reasoning_ended


def _unserved(message: pb.GenerateRequest, dialect: Dialect) -> Iterator[tuple[str, str]]:
    """These change the answer of an engine that was started with the flags for them."""
    if message.watermarking:
        yield "watermarking", "this server has no watermark"
    if message.stopping.HasField("thinking_token_budget"):
        if (budget := message.stopping.thinking_token_budget) < _NO_BUDGET:
            raise invalid("stopping.thinking_token_budget", f"must be at least -1, got {budget}")
        if budget != _NO_BUDGET:
            yield "stopping.thinking_token_budget", "this server cannot cut a thinking block short"
    if is_reasoning(message) and not dialect.reasons:
        yield "engine_reasoning_gate.reasoning_ended", "this server has no reasoning parser"
