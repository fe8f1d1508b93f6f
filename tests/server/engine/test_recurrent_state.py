"""Where recurrent state is snapshotted, who gets a slot, and what a failed step leaves."""

import queue

import pytest

from sglang_ref_server.engine.events import Cause, Failure, Fault, Update
from sglang_ref_server.engine.loop import Engine
from sglang_ref_server.engine.request import Logprobs, Request, Sampling, Stopping
from sglang_ref_server.engine.runner import RECURRENT, CacheAbilities, Outcome
from tests.support.paper_model import Bench

PREFIX = [token % 7 for token in range(200)]
RANDOM = Sampling(temperature=1)


def recurrent(slots=64, page_count=256, page_size=16, **limits):
    capacity = {"abilities": RECURRENT, "state_slots": slots}
    return Bench(page_count, page_size, capacity, **{"prefill_tokens_per_step": 512} | limits)


def solo(prompt, new_tokens=4, **fields):
    bench = Bench(page_count=1024, page_size=16)
    request = bench.add(prompt, new_tokens, **fields)
    bench.finish()
    return [bench.output(request, index) for index in range(request.n)]


def cached(bench, prompt, new_tokens=4, **fields):
    """Run a request to its end, check its output, and return how many tokens were cached."""
    request = bench.add(prompt, new_tokens, **fields)
    bench.finish()
    assert [bench.output(request)] == solo(prompt, new_tokens, **fields)
    return bench.of(request)[0].cached_tokens


@pytest.mark.parametrize("length", [1, 16, 17, 200, 208, 1100])
def test_a_repeated_prompt_reuses_as_much_as_with_kv(length):
    bench, prompt = recurrent(), (PREFIX * 6)[:length]
    assert [cached(bench, prompt) for _ in range(2)] == [0, (length - 1) // 16 * 16]


@pytest.mark.parametrize(("tail", "second"), [(5, 192), (30, 128), (700, 128)])
def test_a_shared_prefix_is_reused_in_part_at_once_and_whole_after_a_branch(tail, second):
    bench = recurrent()
    assert [cached(bench, PREFIX + [token] * tail) for token in (8, 9, 10)] == [0, second, 192]


def test_a_short_shared_prefix_is_reused_after_a_branch():
    bench = recurrent()
    assert [cached(bench, PREFIX[:100] + [token] * 30) for token in (8, 9, 10)] == [0, 0, 96]


@pytest.mark.parametrize(
    ("length", "limits", "ends"),
    [
        (16, {}, [16]),
        (220, {}, [128, 208, 220]),
        (2000, {}, [128, 256, 512, 1024, 1536, 1984, 2000]),
        (120, {"prefill_tokens_per_step": 50}, [48, 96, 112, 120]),
        (220, {"cache_prefixes": False}, [220]),
    ],
)
def test_snapshots_cost_a_prompt_few_steps(length, limits, ends):
    bench = recurrent(**limits)
    bench.add([1] * length, new_tokens=1)
    assert [bench.step().spans[0].end for _ in ends] == ends
    assert bench.scheduler.idle


def test_prompts_that_arrive_together_compute_their_prefix_at_most_twice():
    bench = recurrent()
    requests = [bench.add(PREFIX + [token] * 30) for token in range(8, 14)]
    bench.finish()
    assert [bench.of(each)[0].cached_tokens for each in requests] == [0, 128, 192, 192, 192, 192]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("page_size", [1, 16, 48, 64])
@pytest.mark.parametrize("chunk", [50, 512])
def test_a_second_prompt_reuses_about_half_of_a_shared_prefix_or_more(together, page_size, chunk):
    for tails in (([], []), ([], [9] * 30), ([8] * 30, []), ([8] * 300, [9])):
        bench = recurrent(page_count=1024, page_size=page_size, prefill_tokens_per_step=chunk)
        bench.add(PREFIX + tails[0])
        if not together:
            bench.finish()
        second = bench.add(PREFIX + tails[1])
        bench.finish()
        assert bench.of(second)[0].cached_tokens >= 128 - 128 % page_size, tails


@pytest.mark.parametrize("fields", [{"score_prompt_from": 1}, {"hidden_states": True}], ids=str)
def test_a_prompt_that_can_reuse_nothing_still_leaves_snapshots(fields):
    bench = recurrent()
    assert [cached(bench, PREFIX, **each) for each in (fields, fields, {})] == [0, 0, 192]


def test_continuations_that_are_scored_share_their_context():
    bench = recurrent()
    counts = [cached(bench, PREFIX + [token] * 40, score_prompt_from=200) for token in (8, 9)]
    assert counts == [0, 192]


def test_the_next_turn_resumes_near_the_end_of_an_output_that_kept_one_snapshot():
    bench, prompt = recurrent(slots=4), PREFIX[:20]
    cached(bench, prompt, new_tokens=300)
    output = [token.token_id for token in solo(prompt, 300)[0]]
    assert cached(bench, prompt, new_tokens=1) == 16
    assert cached(bench, [*prompt, *output, 8, 8]) == 304


def test_the_snapshot_that_was_used_longest_ago_goes_first():
    bench = recurrent(slots=4)
    counts = [cached(bench, [token] * 20) for token in (1, 2, 3, 1, 4, 1, 3, 2)]
    assert counts == [0, 0, 0, 16, 0, 16, 16, 0]


def test_a_full_engine_keeps_the_snapshot_of_a_popular_prefix():
    bench = recurrent(slots=8)
    cached(bench, PREFIX[:33])
    requests = [bench.add([*PREFIX[:32], token], new_tokens=40) for token in range(8, 28)]
    bench.finish()
    assert {bench.of(request)[0].cached_tokens for request in requests} == {32}


@pytest.mark.parametrize("forget", ["flush_cache", "replace_weights"])
def test_snapshots_go_with_the_cache(forget):
    bench = recurrent()
    cached(bench, PREFIX)
    getattr(bench.scheduler, forget)(*("new", "") * (forget == "replace_weights"))
    assert cached(bench, PREFIX) == 0


@pytest.mark.parametrize("slots", [1, 2, 5])
def test_forks_may_outnumber_the_slots(slots):
    bench = recurrent(slots)
    request = bench.add(PREFIX[:40], n=30, sampling=RANDOM)
    bench.finish()
    outputs = [bench.output(request, index) for index in range(30)]
    assert outputs == solo(PREFIX[:40], n=30, sampling=RANDOM)
    # With a slot to spare, they take turns and nothing is computed twice.
    assert slots == 1 or bench.runner.computed_tokens == 40 + 30 * 3


@pytest.mark.parametrize("reason", ["parked", "outranked"])
def test_a_sample_gives_up_the_only_slot(reason):
    bench = recurrent(slots=1)
    first = bench.add([1, 2], new_tokens=9)
    bench.step()
    bench.scheduler.park(first, reason == "parked")
    second = bench.add([3], new_tokens=1, priority=reason == "outranked")
    bench.step()
    assert len(bench.output(second)) == 1
    bench.scheduler.park(first, False)
    bench.finish()
    assert [bench.output(first)] == solo([1, 2], 9)


def without(ability):
    return {"abilities": CacheAbilities(**{ability: False})}


def test_a_cache_that_cannot_resume_at_pages_and_has_no_slots_reuses_nothing():
    bench = Bench(capacity=without("resumes_at_pages"))
    assert [cached(bench, PREFIX[:40]) for _ in range(2)] == [0, 0]


def test_a_cache_that_cannot_fork_computes_the_prompt_for_each_sample():
    bench = Bench(capacity=without("forks"), cache_prefixes=False)
    request = bench.add(PREFIX[:10], n=3, sampling=RANDOM)
    bench.finish()
    assert bench.output(request, 2) == solo(PREFIX[:10], n=3, sampling=RANDOM)[2]
    assert bench.runner.computed_tokens == 3 * 13


@pytest.mark.parametrize("capacity", [None, without("rolls_back")])
def test_only_a_cache_that_rolls_back_gets_drafts(capacity):
    bench = Bench(capacity=capacity, draft_tokens=4)
    cached(bench, [0, 1] * 8, new_tokens=60)
    assert bool(bench.scheduler.load().drafted_tokens) == (capacity is None)


def run_on_engine(bench, fails, prompts):
    """Return each prompt's last event. A step that `fails` spoils all that it would write."""
    run, events = bench.runner.run, queue.Queue()

    def run_or_spoil(plan):
        if fails(plan):
            bench.runner.spoil(plan)
            raise MemoryError
        return run(plan)

    bench.runner.run = run_or_spoil
    fields = {"request_id": "", "stopping": Stopping(max_new_tokens=12), "logprobs": Logprobs()}
    requests = [Request(prompt=tuple(each), **fields) for each in prompts]
    for request in requests:
        bench.scheduler.add(request)
    engine, ends = Engine(bench.scheduler, bench.runner), {}
    engine.start(lambda new, _: list(map(events.put, new)), lambda: None)
    try:
        while len(ends) < len(requests):
            if isinstance(event := events.get(timeout=60), Update | Failure):
                ends[event.request] = event
    finally:
        engine.stop()
    bench.scheduler.check_pages()
    return [ends[request] for request in requests]


@pytest.mark.parametrize("slots", [0, 3, 64])
@pytest.mark.parametrize("culprit", [0, 2])
def test_a_step_that_fails_midway_fails_only_the_request_that_caused_it(slots, culprit):
    bench = recurrent(slots, page_size=4) if slots else Bench(capacity=without("repeats_steps"))
    prompts = [[token] * (30 if token == culprit else 9) for token in range(3)]
    ends = run_on_engine(bench, lambda plan: any(span.end > 36 for span in plan.spans), prompts)
    assert ends.pop(culprit).cause is Cause.NO_MEMORY
    assert [[list(end.tokens)] for end in ends] == [solo(end.request.prompt, 12) for end in ends]
    # Nor has the probe spoiled the cache. Three samples in three slots leave no snapshot.
    assert cached(bench, prompts[1]) == (0 if slots == 3 else 8)


def test_samples_that_fail_only_together_all_finish():
    prompts = [[token] * 9 for token in range(3)]
    ends = run_on_engine(recurrent(page_size=4), lambda plan: len(plan.spans) > 1, prompts)
    assert [[list(end.tokens)] for end in ends] == [solo(prompt, 12) for prompt in prompts]


def test_a_higher_priority_catches_up_first_after_a_failed_step():
    bench = recurrent()
    bench.add([1] * 9)
    bench.step()
    bench.add([2] * 9, priority=1)
    bench.scheduler.recompute(bench.scheduler.plan())
    assert [span.token_ids for span in bench.step().spans] == [(2,) * 9]


class Throttle:
    allowed, must_end, ended, is_throttled = None, False, False, True

    def copy(self):
        return self

    def advance(self, _):
        return None


@pytest.mark.parametrize("has_state", [False, True])
def test_a_failed_step_spoils_nothing_of_forks_that_sat_it_out(has_state):
    bench = recurrent() if has_state else Bench()
    forks = bench.add(PREFIX[:6], n=3, sampling=RANDOM, constraint=Throttle())
    bench.add([1])
    bench.step()
    plan = bench.scheduler.plan()
    assert len(plan.spans) == 1
    bench.runner.spoil(plan)
    bench.scheduler.apply(plan, [Outcome([Fault(Cause.INTERNAL, "on purpose")])])
    bench.finish()
    outputs = [bench.output(forks, index) for index in range(3)]
    assert outputs == solo(PREFIX[:6], n=3, sampling=RANDOM)
