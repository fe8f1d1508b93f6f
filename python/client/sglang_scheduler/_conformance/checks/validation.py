"""Checks of bad requests. Whether one is refused is checked apart from how it is refused."""

from typing import cast

from sglang_scheduler._conformance.calls import expect_refusal
from sglang_scheduler._conformance.requests import PROMPT, Request, Sampling
from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import equal, expect


def _bad_top_p() -> Request:
    return Request(sampling={"temperature": 1, "top_p": 1.5})


def _refuses(target: Target, what: str, request: Request) -> None:
    target.need_risk()
    call = target.start(request)
    expect(call.is_refused(), f"the answer to {what}", "a refusal", call.outline())


def _refuses_values(target: Target, name: str, *values: float) -> None:
    for value in values:
        sampling = cast(Sampling, {"temperature": 1, name: value})
        _refuses(target, f"{target.dialect.name_of(name)} {value}", Request(sampling=sampling))


def check_status_is_invalid_argument(target: Target) -> None:
    expect_refusal(target.start(_bad_top_p()), f"{target.dialect.name_of('top_p')} 1.5")


def check_error_names_the_field(target: Target) -> None:
    name, error = target.dialect.name_of("top_p"), target.start(_bad_top_p()).error()
    expect(name in (error or ""), f"the error for {name} 1.5", f"one that says {name}", error)


def check_error_has_no_traceback(target: Target) -> None:
    text = target.start(_bad_top_p()).text()
    expect("Traceback (most recent" not in text, "the error", "no traceback", text)


def check_refusals_leave_it_serving(target: Target) -> None:
    for _ in range(6):
        target.start(_bad_top_p()).drain()
    equal("the count of tokens after six bad requests", len(target.sample().ids), 4)


def check_temperature(target: Target) -> None:
    _refuses_values(target, "temperature", -1)


def check_top_p(target: Target) -> None:
    _refuses_values(target, "top_p", 1.5)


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
    _refuses(target, "token 2000000000", Request(prompt=[*PROMPT, 2_000_000_000]))


def check_empty_request_id(target: Target) -> None:
    _refuses(target, "an empty request_id", Request(request_id="", tokens=1))
