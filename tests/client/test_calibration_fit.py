"""The survey and the fit, on an imagined engine whose times are known and take no time."""

import asyncio
import random
from dataclasses import replace

import pytest

from sglang_scheduler import SchedulerError
from sglang_scheduler._timing_profile import Profile, Work
from sglang_scheduler.cli.calibrate.fit import fit
from sglang_scheduler.cli.calibrate.observations import Observation, observe
from sglang_scheduler.cli.calibrate.probes import Probe, Trace
from sglang_scheduler.cli.calibrate.survey import Survey
from sglang_scheduler.cli.calibrate.worker import Worker

CPU = Profile(
    base_ms=6,
    prefill_base_ms=9,
    sequence_ms=2.4,
    prompt_token_ms=1.5,
    min_ms=12,
    attended_token_ms=0.002,
    prompt_pair_ms=0.0004,
    chunked_prefill_size=512,
)
GPU = Profile(
    base_ms=7,
    prefill_base_ms=20,
    sequence_ms=0.04,
    prompt_token_ms=0.03,
    attended_token_ms=0.00005,
    prompt_pair_ms=0.000001,
    chunked_prefill_size=8192,
    max_running_requests=64,
)
UNSEEN = [Work(1, 0, 0, 50), Work(3, 0, 0, 900), Work(24, 0, 0, 4000), Work(0, 2, 300, 300, 22_650)]


def run(probe, truth, vary, limit):
    """Steps as a continuous batcher does. `vary(ms)` gives each step's actual time."""
    left, done = probe.new_tokens(), [0] * probe.requests
    now, arrivals, ends_s = 0.0, [], [0.0] * probe.requests
    while any(left):
        budget, work, sampled = probe.chunk, [0] * 5, []
        for index in [index for index, count in enumerate(left) if count][:limit]:
            start = done[index]
            count = min(probe.prompt_tokens - start, budget) if start < probe.prompt_tokens else 1
            if not count:
                break
            done[index] += count
            work[3] += done[index]
            if start < probe.prompt_tokens:
                budget -= count
                work[1:3] = work[1] + 1, work[2] + count
                work[4] += sum(range(start + 1, start + count + 1))
            else:
                work[0] += 1
            sampled += [index] * (done[index] >= probe.prompt_tokens)
        now += vary(truth.step_ms(Work(*work))) / 1000
        for index in sampled:
            left[index], ends_s[index] = left[index] - 1, now
        if probe.requests - 1 in sampled:
            arrivals.append((now, len(arrivals) + 1))
    return Trace(probe=probe, arrivals=arrivals, ends_s=ends_s[:-1])


def calibrate(truth, *, noisy=False, max_length=8000, seconds=60, limit=None):
    chance, sent = random.Random(0), []

    async def send(probe, _):
        sent.append(probe)
        spell = 2.5 if noisy and chance.random() < 0.15 else 1

        def vary(ms):  # A step of 12 ms varies by 5%.
            return spell * chance.gauss(ms, noisy * 0.05 * (12 * ms) ** 0.5)

        return run(probe, truth, vary, limit)

    settings = Profile(**truth.settings)
    survey = Survey(send, Worker(max_length=max_length, profile=settings), seconds)
    observations = [each for trace in asyncio.run(survey.run()) for each in observe(trace)]
    return fit(observations, settings), sent, survey.spent_s


def times(profile):
    return [profile.step_ms(work) for work in UNSEEN]


@pytest.mark.parametrize("truth", [CPU, pytest.param(GPU, marks=pytest.mark.thorough)])
def test_exact_times_give_back_every_term(truth):
    profile, _, spent_s = calibrate(truth)
    for name in (name for name in Profile.__slots__ if name.endswith("_ms")):
        assert getattr(profile, name) == pytest.approx(getattr(truth, name), rel=0.01), name
    assert profile.settings == truth.settings and profile.jitter < 0.005
    assert spent_s <= 60


def test_slow_spells_hardly_move_the_fit_and_jitter_is_found():
    profile, _, _ = calibrate(CPU, noisy=True)
    assert times(profile) == pytest.approx(times(CPU), rel=0.06)
    assert profile.jitter == pytest.approx(0.05, rel=0.3)


@pytest.mark.thorough
def test_a_running_limit_that_is_not_told_does_not_mislead():
    profile, _, _ = calibrate(CPU, limit=12)
    assert times(profile) == pytest.approx(times(CPU), rel=0.02)


@pytest.mark.thorough
@pytest.mark.parametrize(("max_length", "pool", "running"), [(56, None, 1), (120, 600, 5)])
def test_the_probes_stay_within_the_workers_limits(max_length, pool, running):
    truth = replace(CPU, max_total_tokens=pool, max_running_requests=running)
    profile, sent, _ = calibrate(truth, max_length=max_length)
    for probe in sent:
        lengths = [probe.prompt_tokens + count for count in probe.new_tokens()]
        assert max(lengths) <= max_length and len(lengths) <= running
        assert not pool or sum(lengths) < pool
    assert times(profile)[0] == pytest.approx(times(CPU)[0], rel=0.02)


def test_a_context_with_no_room_is_refused():
    with pytest.raises(SchedulerError, match="too small to calibrate"):
        calibrate(CPU, max_length=30)


def test_no_term_is_negative_though_larger_batches_are_quicker():
    observations = [
        Observation(steps=[Work(count)], ms=20 - count / 10, prompt_tokens=1, jitter=0)
        for count in (1, 2, 4, 8)
    ]
    profile = fit(observations, Profile())
    assert profile.sequence_ms == 0 and 19.2 < profile.step_ms(Work(8)) < 19.9


def test_tokens_that_share_a_message_share_its_time():
    probe = Probe(requests=1, prompt_tokens=16, steps=30, chunk=-1)
    arrivals = [(0.1 + 0.03 * at, 1 + 3 * at) for at in range(10)]
    first, step = observe(Trace(probe=probe, arrivals=arrivals, ends_s=[]))
    assert (first.ms, step.ms) == pytest.approx((100, 10))
    with pytest.raises(SchedulerError, match="too few messages"):
        fit(list(observe(Trace(probe=probe, arrivals=arrivals[:3], ends_s=[]))), Profile())
