"""The prefix cache may save work, and may change nothing else."""

import time

from sglang_scheduler._conformance.load import is_counted, need_idle
from sglang_scheduler._conformance.samples import same_greedy
from sglang_scheduler._conformance.target import Target, fresh_prompt
from sglang_scheduler._conformance.verdicts import Skipped, equal, expect, fail

_LENGTH = 128  # A prompt of this length fills whole pages, for any page size up to it.
_TRIES = 3  # A fast server may finish before the flush arrives.


def _prompt(target: Target) -> list[int]:
    target.need_room(_LENGTH + 8)
    return fresh_prompt(_LENGTH)


def _need_flush(target: Target) -> None:
    target.need_field("cache_flush")
    if not target.settings.flush_cache:
        raise Skipped("it needs --flush-cache")
    need_idle(target)


def check_hit_changes_nothing(target: Target) -> None:
    prompt = _prompt(target)
    cold, warm = (target.sample(prompt=prompt, top=5) for _ in range(2))
    same_greedy("the second run", warm, cold, target.tolerance)


def check_shared_prefix_changes_nothing(target: Target) -> None:
    first = _prompt(target)
    second = first[:70] + fresh_prompt(9)
    target.sample(prompt=first)
    warm = target.sample(prompt=second, top=5)
    # Scoring the whole prompt bypasses the cache.
    cold = target.sample(prompt=second, top=5, score_from=0)
    same_greedy("a run on a cached prefix", warm, cold, target.tolerance)


def check_new_prompt_is_not_counted(target: Target) -> None:
    target.need_field("final_counts")
    cached = target.sample(prompt=_prompt(target), tokens=1).complete.cached_tokens
    expect(cached <= 8, "cached_tokens of a random prompt", "at most the 8 of mere chance", cached)


def check_last_token_is_never_counted(target: Target) -> None:
    target.need_field("final_counts")
    prompt = _prompt(target)
    for _ in range(2):
        cached = target.sample(prompt=prompt, tokens=1).complete.cached_tokens
        expect(cached < _LENGTH, "cached_tokens", f"less than the prompt's {_LENGTH}", cached)


def check_scoring_bypasses_it(target: Target) -> None:
    prompt = _prompt(target)
    target.sample(prompt=prompt, tokens=1)
    complete = target.sample(prompt=prompt, tokens=1, score_from=0).complete
    equal("the count of scores", len(complete.scores.values), _LENGTH)
    equal("cached_tokens", complete.cached_tokens, 0)


def check_flush_empties_it(target: Target) -> None:
    prompt = _prompt(target)
    cold = target.sample(prompt=prompt, top=5)
    _need_flush(target)
    # An engine sends a request's last token a moment before it lets go of the request.
    deadline = time.monotonic() + target.settings.settle_s
    while not (reply := target.adapter.flush_cache()).success and time.monotonic() < deadline:
        time.sleep(0.1)
    expect(reply.success, "FlushCache while idle", "success", reply.message)
    again = target.sample(prompt=prompt, top=5)
    equal("cached_tokens", again.complete.cached_tokens, 0)
    same_greedy("a run after the flush", again, cold, target.tolerance)


def check_flush_is_refused_while_busy(target: Target) -> None:
    _need_flush(target)
    for _ in range(_TRIES):
        call = target.begin(target.long_request())
        if not target.adapter.flush_cache().success:
            call.advance()
            return
        # A success is wrong only if the request outlived the flush.
        if is_counted(target, call):
            fail("FlushCache during a request", "no success", "success")
        if call.code is None:
            break
        call.expect_success()
    raise Skipped("nothing shows that the request outlived the flush")
