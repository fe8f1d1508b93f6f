"""What a request costs the engine's thread grows no faster than its work, and fails only itself."""

import tracemalloc
from types import SimpleNamespace

import pytest

from sglang_ref_server.engine.events import Cause, Token
from sglang_ref_server.engine.request import Sampling, Stopping
from sglang_ref_server.engine.runner import Outcome
from sglang_ref_server.engine.stops import StopRules
from tests.support.counting import lines_run
from tests.support.paper_model import Bench


def step(bench):
    """A step without a runner, and without the bench's check of every page."""
    plan = bench.scheduler.plan()
    bench.scheduler.apply(plan, [Outcome([Token(1)] * len(span.picks)) for span in plan.spans])


def memory_kept(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_a_waiting_request_costs_no_more_for_its_n():
    def lines(n):
        bench = Bench()
        return lines_run(lambda: bench.scheduler.cancel(bench.add([1], n=n)))

    assert lines(1024) == lines(1)


def test_an_abort_ends_the_samples_that_have_yet_to_fork_and_a_cancel_tells_nobody():
    bench = Bench()
    aborted, cancelled = bench.add([1], n=3), bench.add([2], n=3)
    bench.scheduler.abort(aborted)
    bench.scheduler.cancel(cancelled)
    ends = [(update.index, update.finish.reason) for update in bench.of(aborted)]
    assert ends == [(0, "abort"), (1, "abort"), (2, "abort")]
    assert bench.scheduler.idle and not bench.of(cancelled)


@pytest.mark.parametrize("is_aborted", [False, True])
def test_n_does_not_multiply_the_time_for_a_long_prompt(is_aborted):
    def lines(length, n):
        bench = Bench(page_count=1000, page_size=1)
        request = bench.add([1] * length, new_tokens=1 + is_aborted, n=n)
        count = lines_run(lambda: (step(bench), bench.scheduler.abort(request)))
        bench.scheduler.check_pages()
        assert bench.scheduler.load().used_tokens == 0
        return count

    assert lines(400, 50) - lines(400, 2) == lines(4, 50) - lines(4, 2)


def test_samples_share_the_prompts_scores_and_its_penalised_tokens():
    def kept(n):
        bench = Bench(page_count=100, page_size=64, prefill_tokens_per_step=4000)
        sampling = Sampling(repetition_penalty=2, penalises_prompt=True)
        fields = {"sampling": sampling, "score_prompt_from": 1, "stream_interval": 1}
        return memory_kept(lambda: (bench.add(range(4000), n=n, **fields), step(bench)))

    assert (kept(21) - kept(1)) / 20 < 4000  # That is less than a byte for a token of the prompt.


@pytest.mark.parametrize("crowd", ["forks", "parked", "priorities"])
def test_a_step_takes_no_longer_for_the_samples_that_sit_it_out(crowd):
    def lines(count):
        bench = Bench(page_count=8, max_running=1)
        if crowd == "priorities":
            for priority in range(count):
                bench.add([1], new_tokens=1, priority=Priority(priority))
        else:
            request = bench.add([1] * 4, new_tokens=9, n=count)
            step(bench)
        if crowd == "parked":  # The next prompt needs the whole pool.
            bench.scheduler.park(request, True)
            bench.add([2] * 31, new_tokens=1)
            step(bench)
            bench.add([3] * 20, new_tokens=9)
            bench.add([4] * 20)
        return lines_run(lambda: step(bench))

    assert lines(500) < 1.2 * lines(10)


class Priority(int):
    """Makes each comparison a line of Python, so that it is counted."""

    def __gt__(self, other):
        return int(self) > int(other)


def test_text_before_the_minimum_length_is_searched_once():
    class Text(str):
        searched = 0

        def __radd__(self, other):
            return Text(other + str(self))

        def rfind(self, string, start=0):
            Text.searched += max(len(self) - start - len(string) + 1, 0)
            return super().rfind(string, start)

    decoder = SimpleNamespace(push=lambda _: Text("a"))
    stopping = Stopping(strings=("ab", "b" * 200), min_new_tokens=500, strings_before_min=False)
    rules = StopRules(stopping, SimpleNamespace(decoder=lambda **_: decoder))
    assert not any(rules.check(0, ends_constraint=False) for _ in range(500))
    assert 0 < Text.searched <= 2 * 500


@pytest.mark.parametrize(
    ("error", "cause"), [(UnicodeError, Cause.INTERNAL), (MemoryError, Cause.NO_MEMORY)]
)
def test_an_exception_in_taking_a_token_fails_only_its_request(error, cause):
    class Broken:
        allowed, must_end, ended, is_throttled = None, False, False, False

        def copy(self):
            raise error

    bench = Bench()
    bad, good = bench.add([1, 2], n=3, constraint=Broken()), bench.add([3, 4])
    bench.finish()
    assert [event.cause for event in bench.of(bad)] == [cause]
    assert len(bench.output(good)) == 4
    assert bench.scheduler.load().used_tokens == 0
