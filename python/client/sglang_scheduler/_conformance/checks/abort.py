"""Checks of ending work early. Only ids that these checks made up are ever aborted."""

import dataclasses

from grpc import StatusCode

from sglang_scheduler._conformance.requests import PROMPT, Request, new_id
from sglang_scheduler._conformance.samples import completes_of
from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import equal, fail

_TRIES = 3  # A fast server may finish before the Abort arrives.


def _abort_ends(target: Target, n: int) -> None:
    for _ in range(_TRIES):
        request = target.long_request(n)
        call = target.begin(request)
        target.adapter.abort(request.request_id)
        reasons = [complete.finish_reason for complete in completes_of(call)]
        if "length" not in reasons:
            break
    equal("the finish reasons", reasons, ["abort"] * n)


def _work_ends(target: Target, what: str) -> None:
    equal(f"the requests in flight {target.settings.settle_s:g} s after {what}", target.settle(), 0)


def check_ends_the_stream(target: Target) -> None:
    _abort_ends(target, 1)


def check_ends_every_sample(target: Target) -> None:
    _abort_ends(target, 3)


def check_takes_an_exact_id(target: Target) -> None:
    target.need_room(len(PROMPT) + 130)
    victim = target.long_request(target.n_or_one(2))
    bystander = Request(tokens=128, stream=True, request_id=f"{victim.request_id}0")
    target.begin(victim)
    call = target.begin(bystander)
    target.adapter.abort(victim.request_id)
    reasons = [complete.finish_reason for complete in completes_of(call)]
    equal("the end of a request whose id extends the aborted one", reasons, ["length"])


def check_unknown_id_is_no_success(target: Target) -> None:
    was_found = target.adapter.abort(new_id())
    if was_found is not None:  # Where the reply says nothing, it only has to come.
        equal("success", was_found, False)


def check_cancel_frees_the_work(target: Target) -> None:
    request = target.long_request(target.n_or_one(3))
    target.need_idle()
    target.begin(request).cancel()
    _work_ends(target, "a cancel")


def check_deadline_frees_the_work(target: Target) -> None:
    request = target.long_request(target.n_or_one(3))
    target.need_idle()
    target.start(request, timeout_s=0.5).drain()
    _work_ends(target, "a deadline")


def check_running_id_is_not_reused(target: Target) -> None:
    for _ in range(_TRIES):
        request = target.long_request()
        first = target.begin(request)
        second = target.start(dataclasses.replace(request, tokens=1)).drain()
        first.cancel()
        if second.error() and second.code is not StatusCode.DEADLINE_EXCEEDED:
            return
    fail("the answer to an id that is still running", "a refusal", second.outline())
