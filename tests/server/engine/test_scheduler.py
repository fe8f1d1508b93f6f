from sglang_ref_server.engine.events import Cause, Fault, Token, UsedVersion
from sglang_ref_server.engine.runner import Outcome
from tests.support.paper_model import Bench

PROMPT = [position % 7 for position in range(18)]


def test_samples_share_one_prefill():
    bench = Bench()
    request = bench.add(PROMPT, new_tokens=3, n=5)
    bench.finish()
    assert bench.runner.computed_tokens == len(PROMPT) + 5 * 2
    assert len({tuple(bench.output(request, index)) for index in range(5)}) == 5


def test_cached_tokens_counts_the_whole_pages_that_were_not_computed_again():
    bench = Bench(page_size=4)
    bench.add(PROMPT, new_tokens=1)
    bench.finish()
    for prompt, cached in [(PROMPT, 16), (PROMPT[:16], 12), ([*PROMPT[:9], 6, 6, 6, 6], 8)]:
        before = bench.runner.computed_tokens
        request = bench.add(prompt, new_tokens=1)
        bench.finish()
        assert bench.of(request)[0].cached_tokens == cached
        assert bench.runner.computed_tokens - before == len(prompt) - cached


def test_output_is_cached_for_the_next_turn():
    bench = Bench(page_size=4)
    first = bench.add(PROMPT, new_tokens=11)
    bench.finish()
    second = bench.add([*PROMPT, *(token.token_id for token in bench.output(first)), 1])
    bench.finish()
    assert bench.of(second)[0].cached_tokens == 28


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    bench = Bench(page_size=4)
    for last in range(6):
        bench.add([*PROMPT[:16], last], new_tokens=1)
    bench.finish()
    assert bench.runner.computed_tokens == 16 + 6


def test_the_least_recently_used_prefix_is_evicted_first():
    bench = Bench(page_count=5, page_size=4)

    def cached_tokens(token_id):
        request = bench.add([token_id] * 9, new_tokens=1)
        bench.finish()
        return bench.of(request)[0].cached_tokens

    assert [cached_tokens(token_id) for token_id in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 0]


def test_a_long_prompt_is_chunked_while_others_keep_decoding():
    bench = Bench(prefill_tokens_per_step=5)
    bench.add([6], new_tokens=20)
    bench.step()
    bench.add(PROMPT)
    sizes = [[len(span.token_ids) for span in bench.step().spans] for _ in range(4)]
    assert sizes == [[1, 5], [1, 5], [1, 5], [1, 3]]


def test_a_step_never_runs_more_samples_than_the_limit():
    bench = Bench(max_running=3)
    request = bench.add(PROMPT, n=8)
    while not bench.scheduler.idle:
        assert len(bench.step().spans) <= 3
    assert [len(bench.output(request, index)) for index in range(8)] == [4] * 8


def test_the_youngest_request_is_preempted():
    bench = Bench(page_count=6, page_size=4)
    old, young = bench.add([1] * 8, new_tokens=12), bench.add([2] * 8, new_tokens=12)
    while not bench.of(old):
        bench.step()
    assert bench.scheduler.load().retracted == 1
    assert not bench.of(young)
    bench.finish()
    assert len(bench.output(young)) == 12


def test_only_requests_that_would_wait_count_against_the_queue():
    bench = Bench(max_running=2, max_queued=1)
    requests = [bench.add(PROMPT) for _ in range(4)]
    assert [bench.of(request) for request in requests[:3]] == [[], [], []]
    assert bench.of(requests[3])[0].cause == Cause.QUEUE_FULL


def test_logits_that_are_not_finite_fail_only_their_request():
    bench = Bench()
    bad, good = bench.add([1, 2], n=2), bench.add([3, 4])
    plan = bench.scheduler.plan()
    result = bench.runner.run(plan)
    result[0].tokens[1] = Fault(Cause.INTERNAL, "not finite")
    bench.scheduler.apply(plan, result)
    bench.finish()
    assert [event.cause for event in bench.of(bad)] == [Cause.INTERNAL]
    assert len(bench.output(good)) == 4


def test_preempted_samples_do_not_fill_the_queue():
    bench = Bench(page_count=8, max_queued=1)
    bench.add([1], new_tokens=30, n=6)
    while bench.scheduler.load().retracted < 2:
        bench.step()
    assert bench.of(bench.add([2])) == []


def test_waiting_tokens_leave_out_what_is_cached():
    bench = Bench(page_size=4)
    bench.add(PROMPT)
    bench.finish()
    bench.add(PROMPT)
    assert bench.scheduler.load().waiting_tokens == 2


def test_rejected_drafts_give_their_pages_back():
    bench = Bench(60, 1, draft_tokens=11)
    bench.add([4, 5, 2, 6] * 3 + [0, 1, 0, 1, 0, 5, 1, 0, 1, 6], 30)
    while not bench.scheduler.idle:
        bench.step()
        load = bench.scheduler.load()
        assert load.used_tokens in (0, load.prompt_tokens + load.generated_tokens - 1)
    assert load.drafted_tokens > load.accepted_tokens


def test_a_higher_priority_drafts_first_though_it_is_not_steady():
    bench = Bench(draft_tokens=3)
    bench.add([1, 2, 3, 4] * 5, 10)
    bench.add([1, 5, 6, 0] * 5, 10, priority=1, experts_from=0)
    bench.scheduler.apply(bench.scheduler.plan(), [Outcome([Token(1)])] * 2)
    assert {span.token_ids for span in bench.scheduler.plan().spans} == {(1,), (1, 5, 6)}


def test_higher_priorities_overtake_and_equal_ones_keep_their_order():
    bench = Bench(max_running=1)
    sent = [bench.add([1], 3, priority=priority) for priority in (0, 5, -1, 5)]
    bench.finish()
    bench.of(sent[0])
    assert [sent.index(event.request) for event in bench.events] == [1, 3, 0, 2]


def test_a_higher_priority_takes_the_pages_of_a_lower_one():
    bench = Bench(page_count=6, cache_prefixes=False)
    low = bench.add([1] * 12, 10)
    bench.step()
    equal, high = bench.add([2] * 16, 2), bench.add([3] * 16, 2, priority=1)
    assert [span.token_ids[0] for span in bench.step().spans] == [3]
    bench.finish()
    assert bench.scheduler.load().preemptions == 1 and len(bench.output(low)) == 10
    assert [event.request for event in bench.events] == [high, low, equal]


def test_forked_samples_run_before_a_younger_request():
    bench = Bench(max_running=3)
    older, younger = bench.add(PROMPT, n=3), bench.add(PROMPT[1:])
    for _ in range(4):
        bench.step()
    assert [len(bench.output(older, index)) for index in range(3)] == [4, 4, 4]
    assert not any(update.finish for update in bench.of(younger))


def test_a_request_hears_of_the_weights_that_made_its_cached_prefix():
    bench = Bench(prefill_tokens_per_step=4)
    bench.add(PROMPT, new_tokens=1)
    bench.finish()
    # The first takes all of the long prompts' share, so the second has only its cached pages.
    first, second = bench.add([5] * 40), bench.add(PROMPT + [6] * 40)
    third = bench.add([4] * 40)
    assert [span.token_ids[0] for span in bench.step().spans] == [5]
    bench.scheduler.replace_weights("new", "")
    bench.finish()
    used = [event for event in bench.scheduler.take_events() if isinstance(event, UsedVersion)]
    assert [
        [event.version for event in used if event.request is request]
        for request in (first, second, third)
    ] == [["default", "new"], ["default", "new"], ["new"]]
