"""When sim's steps end, by a clock that only the test and sim's own sleep move."""

import statistics
from types import SimpleNamespace

import pytest

from sglang_ref_server.config import ServerConfig
from sglang_ref_server.engine.runner import Capacity, DecodeBatch, Span, StepPlan
from sglang_ref_server.sim import runner, timing
from sglang_scheduler._timing_profile import Profile

PROFILE = Profile(
    base_ms=10,
    prefill_base_ms=30,
    sequence_ms=2,
    prompt_token_ms=1.5,
    min_ms=15,
    attended_token_ms=0.01,
    prompt_pair_ms=0.001,
)
PROMPT = Span([1] * 4, 96, [], [])  # Its tokens have 97 + 98 + 99 + 100 pairs.


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(timing, "time", clock)
    return clock


@pytest.fixture
def play(clock):
    def play(rows, spans=(), steps=1, **flags):
        """Returns each step's milliseconds. A row's sequence has 100 tokens."""
        timer, times = timing.StepTimer(ServerConfig(model_path="sim", **flags)), []
        for _ in range(steps):
            began = clock.now
            timer.begin()
            timer.wait_out(StepPlan(list(spans), [], batch=DecodeBatch(positions=[99] * rows)))
            times.append(1000 * (clock.now - began))
        return times

    return play


@pytest.mark.parametrize(
    ("rows", "spans", "ms"),
    [
        (1, [], 15 + 1),
        (8, [], 10 + 16 + 8),
        (0, [PROMPT], 30 + 2 + 6 + 1 + 0.394),
        (8, [PROMPT], 30 + 18 + 6 + 9 + 0.394),
        (0, [Span([1] * 4, 96, [], [], decodes=True)], 10 + 8 + 1),
    ],
    ids=["floor", "batch", "prompt", "mixed", "draft"],
)
def test_a_step_takes_the_sum_of_its_terms(play, rows, spans, ms):
    assert play(rows, spans, step_times=PROFILE) == [pytest.approx(ms)]


def test_one_base_serves_both_kinds_of_step(play):
    assert play(0, [PROMPT], step_times=Profile(base_ms=7)) == [pytest.approx(7)]


@pytest.mark.parametrize(("rows", "spans", "ms"), [(8, [], 5), (0, [PROMPT], 8), (8, [PROMPT], 13)])
def test_the_flags_time_prompt_tokens_and_steps_that_decode(play, rows, spans, ms):
    assert play(rows, spans, sim_prefill_ms=2, sim_decode_ms=5) == [pytest.approx(ms)]


def test_jitter_keeps_the_mean_and_follows_the_seed(play):
    profile = Profile(base_ms=10, jitter=0.3)
    times = play(1, steps=4000, step_times=profile)
    assert statistics.fmean(times) == pytest.approx(10, rel=0.02)
    assert statistics.stdev(times) == pytest.approx(3, rel=0.1)
    assert play(1, steps=5, step_times=profile) == pytest.approx(times[:5])
    assert play(1, steps=5, step_times=profile, random_seed=1) != pytest.approx(times[:5])


@pytest.mark.parametrize(
    ("is_ahead", "gap_s", "ends_s"),
    [(False, 0.5, [2, 4.5, 6.5]), (True, 0.5, [2, 4, 6]), (True, 10, [2, 12, 14])],
)
def test_a_step_planned_ahead_begins_when_the_last_ends(clock, is_ahead, gap_s, ends_s):
    config = ServerConfig(model_path="sim", sim_decode_ms=2000)
    language = SimpleNamespace(vocab_size=8)
    sim, ends = runner.SimRunner(language, Capacity(page_count=1, page_size=4), config), []
    for step in range(3):
        clock.sleep(gap_s if step == 1 else 0)
        sim.run(StepPlan([Span([1], 0, [0], [], decodes=True)], [], is_ahead=is_ahead and step > 0))
        ends.append(clock.now)
    assert ends == ends_s


def test_a_long_step_varies_by_a_smaller_share(play):
    times = play(25, steps=4000, step_times=Profile(sequence_ms=10, jitter=0.3))
    assert statistics.stdev(times) == pytest.approx(250 * 0.3 / 5, rel=0.1)
