"""Checks of ending work early. Only ids that these checks made up are ever aborted."""

import dataclasses
import time

from grpc import StatusCode

from sglang_scheduler._conformance.calls import Call
from sglang_scheduler._conformance.load import is_counted, need_figures, need_idle, requests_left
from sglang_scheduler._conformance.replies import Reply
from sglang_scheduler._conformance.requests import PROMPT, Request, new_id
from sglang_scheduler._conformance.samples import completes_of, samples_of
from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import Skipped, equal, expect, fail

_TRIES = 3  # A fast server may finish before the Abort arrives.
_DEADLINES = 12
_UNSEEN = "the load figures never counted the request, so they cannot show that it was freed"


def _reasons_after_abort(target: Target, request: Request, call: Call[list[Reply]]) -> list[str]:
    started = time.monotonic()
    target.adapter.abort(request.request_id)
    # Once a later request has been served, the engine has seen the Abort, however slow it is.
    target.expect_serving("an Abort")
    # What remains is to read what was sent meanwhile, which takes longer on a loaded machine.
    if not call.ends_within(target.settings.settle_s + 3 * (time.monotonic() - started)):
        fail("the stream after an Abort", "its end", "it stays open")
    return [complete.finish_reason for complete in completes_of(call)]


def _abort_ends(target: Target, n: int) -> None:
    for _ in range(_TRIES):
        request = target.long_request(n)
        call = target.begin(request)
        call.advance(8 * (n - 1))  # By then every sample runs. One that waits may end otherwise.
        reasons = _reasons_after_abort(target, request, call)
        if not {"length", "stop"} & set(reasons):
            break
    equal("the finish reasons", reasons, ["abort"] * n)


def _need_to_see_work(target: Target) -> None:
    target.need_generation()
    need_figures(target)
    need_idle(target)


def check_ends_the_stream(target: Target) -> None:
    _abort_ends(target, 1)


def check_ends_every_sample(target: Target) -> None:
    _abort_ends(target, 3)


def check_takes_an_exact_id(target: Target) -> None:
    target.need_room(len(PROMPT) + 130)
    victim = target.long_request(target.n_or_one(2))
    bystander = Request(tokens=128, stream=True, request_id=f"{victim.request_id}0")
    target.begin(victim)
    call = target.begin(bystander, target.time_for(bystander))
    target.adapter.abort(victim.request_id)
    (sample,) = samples_of(call, bystander)
    end = f"{len(sample.ids)} tokens, and {sample.complete.finish_reason!r}"
    is_whole = len(sample.ids) == 128 and sample.complete.finish_reason != "abort"
    expect(is_whole, "the end of a request whose id extends the aborted one", "128 tokens", end)


def check_unknown_id_is_no_success(target: Target) -> None:
    was_found = target.adapter.abort(new_id())
    if was_found is not None:  # Where the reply says nothing, it only has to come.
        equal("success", was_found, False)


def check_cancel_frees_the_work(target: Target) -> None:
    _need_to_see_work(target)
    for _ in range(_TRIES):
        request = target.long_request(target.n_or_one(3))
        call = target.start(request)
        if is_counted(target, call, request.n):
            call.cancel()
            equal("the requests left after a cancel", requests_left(target), 0)
            return
        if call.code is None:
            break
        call.expect_success()
    raise Skipped(_UNSEEN)


def check_deadline_frees_the_work(target: Target) -> None:
    """The deadline must fall after the figures count the request and before it ends: search."""
    _need_to_see_work(target)
    seconds = 0.25
    for _ in range(_DEADLINES):
        request = target.long_request(target.n_or_one(3))
        call = target.start(request, timeout_s=seconds)
        was_counted = is_counted(target, call, request.n)
        if not was_counted and call.code is None:
            break
        # If the server's clock strikes first, the call ends as cancelled.
        if call.drain().code not in (StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED):
            call.expect_success()
            seconds /= 3
            continue
        equal("the requests left after a deadline", requests_left(target), 0)
        if was_counted:
            return
        if (seconds := seconds * 2) > target.settings.timeout_s:
            break
    target.expect_serving("a deadline")
    raise Skipped(_UNSEEN)


def check_running_id_is_not_reused(target: Target) -> None:
    for _ in range(_TRIES):
        request = target.long_request()
        first = target.begin(request)
        twin = dataclasses.replace(request, tokens=1)
        second = target.start(twin)
        if second.is_unanswered():
            break
        if second.error():
            target.expect_serving("a refusal")
            return
        if target.dialect.ids_are_labels:
            # Serving both is right, as long as neither takes the other's output.
            equal("the count of the second's tokens", len(samples_of(second, twin)[0].ids), 1)
            equal("the first's completes", len(_reasons_after_abort(target, request, first)), 1)
            return
        first.cancel()
    fail("the answer to an id that is still running", "a refusal", second.outline())
