"""Finds which protocol a server speaks, with calls that change nothing on it."""

from typing import TypeVar

from grpc import StatusCode

from sglang_scheduler._steps import Plan
from sglang_scheduler._wire import revisions
from sglang_scheduler._wire.revisions import SGLANG_SERVICE, VLLM_SERVICE, Revision
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import ProtocolError, ServerError, UnsupportedError

_T = TypeVar("_T")

# These say nothing about the server's schema, so no guess may be built on them.
_NOT_REACHED = (
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.CANCELLED,
    StatusCode.RESOURCE_EXHAUSTED,
)
_NOT_ADMITTED = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)


def detect() -> Plan[Revision]:
    return (yield from _by_reflection()) or (yield from _by_probes())


def _by_reflection() -> Plan[Revision | None]:
    from sglang_scheduler._wire import reflection

    # The list comes first, as a Python server describes any schema that it has imported.
    services = (yield from _answer(reflection.services(), _NOT_REACHED)) or []
    if SGLANG_SERVICE not in services:
        return revisions.VLLM if VLLM_SERVICE in services else None
    fields = yield from _answer(reflection.fields_beside(SGLANG_SERVICE), _NOT_REACHED)
    if not fields:
        return None
    if fields.get(("GenerateStreamChunk", 1)) == "token_id":
        raise UnsupportedError(
            "the server speaks the protocol of sglang 0.5.3rc0, which this client does not. "
            "Run sglang 0.5.3rc2 or later"
        )
    if fields.get(("SamplingParams", 17)) == "lora_path":
        return revisions.RC2
    if fields.get(("MultimodalInputs", 4)) == "processed_features":
        return revisions.OLD
    has_both_layouts = ("EmbedResponse", 2) in fields and ("EmbedResponse", 5) in fields
    return revisions.SUPERSET if has_both_layouts else revisions.SMG


def _by_probes() -> Plan[Revision]:
    def has_model_info(service: str) -> Plan[bool | None]:
        return _answer(Rpc(f"/{service}/GetModelInfo", b"", lambda _: True), fatal)

    fatal = _NOT_REACHED + _NOT_ADMITTED
    if not (yield from has_model_info(SGLANG_SERVICE)):
        return revisions.VLLM if (yield from has_model_info(VLLM_SERVICE)) else revisions.SUPERSET
    info = yield from _answer(revisions.codec_for(revisions.SUPERSET).server_info(), fatal)
    if info is None or "extensions" in info.scheduler_info:
        return revisions.SUPERSET
    return revisions.SMG if info.max_total_num_tokens else revisions.OLD


def _answer(rpc: Rpc[_T], fatal: tuple[StatusCode, ...]) -> Plan[_T | None]:
    try:
        answer: _T = yield rpc
    except (ServerError, ProtocolError, UnsupportedError) as error:
        if isinstance(error, ServerError) and error.code in fatal:
            raise
        return None
    return answer
