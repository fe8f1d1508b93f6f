"""Checks of bad requests. Whether one is refused is checked apart from how it is refused."""

import dataclasses
from typing import NamedTuple, cast

from sglang_scheduler._conformance.calls import Call, expect_refusal
from sglang_scheduler._conformance.replies import Reply
from sglang_scheduler._conformance.requests import PROMPT, Request, Sampling, new_id
from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import Skipped, expect


class _Refusal(NamedTuple):
    what: str
    field: str
    request: Request
    call: Call[list[Reply]]


def _bad_top_p() -> Request:
    """An engine that does not check this value keeps every token, so it is safe to send."""
    return Request(sampling={"temperature": 1, "top_p": 1.5})


def _some_refusal(target: Target) -> _Refusal:
    """Draw a refusal with a harmless request, even from a server that checks no values."""
    field, request = target.dialect.name_of("top_p"), _bad_top_p()
    what, call = f"{field} 1.5", target.start(request)
    if call.error() is None:
        field, request = target.dialect.name_of("prompt"), Request(omits_prompt=True)
        what, call = f"a request without {field}", target.start(request)
    holds = call.error() is not None and not call.is_unanswered()
    expect(holds, f"the answer to {what}", "a refusal", call.outline())
    target.expect_serving(what)
    return _Refusal(what, field, request, call)


def _expect_refused(target: Target, what: str, request: Request) -> None:
    call = target.start(request)
    expect(call.is_refused(), f"the answer to {what}", "a refusal", call.outline())
    target.expect_serving(what)


def _refuses(target: Target, what: str, request: Request) -> None:
    target.need_risk()
    _expect_refused(target, what, request)


def _refuses_values(target: Target, name: str, *values: float) -> None:
    for value in values:
        sampling = cast(Sampling, {"temperature": 1, name: value})
        _refuses(target, f"{target.dialect.name_of(name)} {value}", Request(sampling=sampling))


def check_status_is_invalid_argument(target: Target) -> None:
    refusal = _some_refusal(target)
    expect_refusal(refusal.call, refusal.what)


def check_error_names_the_field(target: Target) -> None:
    what, field, _, call = _some_refusal(target)
    error = call.error() or ""
    expect(field.lower() in error.lower(), f"the error for {what}", f"one that says {field}", error)


def check_error_has_no_traceback(target: Target) -> None:
    text = _some_refusal(target).call.text()
    expect("Traceback (most recent" not in text, "the error", "no traceback", text)


def check_refusals_leave_it_serving(target: Target) -> None:
    request = _some_refusal(target).request
    for _ in range(6):
        target.start(dataclasses.replace(request, request_id=new_id())).drain()
    target.expect_serving("six bad requests")


def check_temperature(target: Target) -> None:
    _refuses_values(target, "temperature", -1)


def check_top_p(target: Target) -> None:
    _expect_refused(target, f"{target.dialect.name_of('top_p')} 1.5", _bad_top_p())


def check_min_p(target: Target) -> None:
    _refuses_values(target, "min_p", 1.5)


def check_penalties(target: Target) -> None:
    _refuses_values(target, "frequency_penalty", 3, -3)
    _refuses_values(target, "presence_penalty", 3, -3)


def check_minimum_above_the_limit(target: Target) -> None:
    _refuses_values(target, "min_new_tokens", 5)


def check_empty_prompt(target: Target) -> None:
    _refuses(target, "an empty prompt", Request(prompt=[]))


def check_token_outside_the_vocabulary(target: Target) -> None:
    target.need_harmless({"unknown_token"})
    _refuses(target, "token 2000000000", Request(prompt=[*PROMPT, 2_000_000_000]))


def check_empty_request_id(target: Target) -> None:
    target.need_field("required_request_id")
    if target.dialect.ids_are_labels:
        raise Skipped(f"the {target.dialect.name} protocol may serve any request_id")
    _refuses(target, "an empty request_id", Request(request_id="", tokens=1))
