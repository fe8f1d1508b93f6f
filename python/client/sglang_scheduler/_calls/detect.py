"""Finds which protocol a server speaks, with calls that change nothing on it."""

import dataclasses
from typing import TypeVar

from grpc import StatusCode

from sglang_scheduler._calls.steps import Routine
from sglang_scheduler._wire import dialects
from sglang_scheduler._wire.dialects import SGLANG_SERVICE, VLLM_SERVICE, Dialect
from sglang_scheduler._wire.registry import codec_for
from sglang_scheduler._wire.rpc import Query, Rpc
from sglang_scheduler._wire.status import NOT_REACHED
from sglang_scheduler.errors import ProtocolError, ServerError, UnsupportedError

_T = TypeVar("_T")

_NOT_ADMITTED = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)
# Each of these is the only dialect of its service.
_OTHERS = (dialects.VLLM, dialects.SGLANG_NATIVE, dialects.VLLM_NATIVE)
_PROBED = {
    VLLM_SERVICE: dialects.VLLM,
    dialects.SGLANG_NATIVE_SERVICE: dialects.SGLANG_NATIVE,
    dialects.VLLM_CONTROL_SERVICE: dialects.VLLM_NATIVE,
}
_ASSUMED = dataclasses.replace(
    dialects.SUPERSET,
    doubt=f"the protocol sglang was only assumed: reflection named no known service, and none of "
    f"{', '.join([SGLANG_SERVICE, *_PROBED, dialects.VLLM_NATIVE_SERVICE])} answered a probe",
)


def detect() -> Routine[Dialect]:
    return (yield from by_reflection()) or (yield from by_probes())


def by_reflection() -> Routine[Dialect | None]:
    from sglang_scheduler._wire import reflection

    # The list comes first, as a Python server describes any schema that it has imported.
    services = (yield from _answer(reflection.services(), NOT_REACHED)) or []
    if SGLANG_SERVICE not in services:
        return next((each for each in _OTHERS if each.service in services), None)
    fields = yield from _answer(reflection.fields_beside(SGLANG_SERVICE), NOT_REACHED)
    if not fields:
        return None
    if fields.get(("GenerateStreamChunk", 1)) == "token_id":
        return dialects.RC0
    if fields.get(("SamplingParams", 17)) == "lora_path":
        return dialects.RC2
    if fields.get(("MultimodalInputs", 4)) == "processed_features":
        return dialects.OLD
    has_both_layouts = ("EmbedResponse", 2) in fields and ("EmbedResponse", 5) in fields
    return dialects.SUPERSET if has_both_layouts else dialects.SMG


def by_probes() -> Routine[Dialect]:
    """Guess from the server's answers. One that answers no probe counts as `sglang`."""

    def has_model_info(service: str) -> Routine[bool | None]:
        return _answer(Rpc(f"/{service}/GetModelInfo", b"", lambda _: True), fatal)

    fatal = NOT_REACHED + _NOT_ADMITTED
    if not (yield from has_model_info(SGLANG_SERVICE)):
        for service, dialect in _PROBED.items():
            if (yield from has_model_info(service)):
                return dialect
        return dialects.VLLM_NATIVE if (yield from _answer(_no_prompt(), fatal)) else _ASSUMED
    info = yield from _answer(codec_for(dialects.SUPERSET).server_info(), fatal)
    if info is None or "extensions" in info.scheduler_info:
        return dialects.SUPERSET
    return dialects.SMG if info.max_total_num_tokens else dialects.OLD


def _no_prompt() -> Rpc[bool]:
    """vLLM's front end may serve Inference without Control. It refuses an empty request."""

    def is_refusal(error: ServerError) -> bool:
        if error.code is not StatusCode.INVALID_ARGUMENT:
            raise error
        return True

    path = f"/{dialects.VLLM_NATIVE_SERVICE}/GenerateStream"
    return Rpc(path, b"", lambda _: False, on_error=is_refusal)


def _answer(rpc: Query[_T], fatal: tuple[StatusCode, ...]) -> Routine[_T | None]:
    """Return the answer to a probe, or None if it fails with a status that is not `fatal`."""
    try:
        answer: _T = yield rpc
    except (ServerError, ProtocolError, UnsupportedError) as error:
        if isinstance(error, ServerError) and error.code in fatal:
            raise
        return None
    return answer
