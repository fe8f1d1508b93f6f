"""How `bench` paces its requests."""

import asyncio
import itertools
import statistics

import pytest

from sglang_scheduler import SchedulerError
from sglang_scheduler.cli._load import Job, measure
from sglang_scheduler.cli.bench import arrival_times


def test_arrivals_are_a_poisson_process_that_repeats():
    times = list(itertools.islice(arrival_times(50), 5000))
    gaps = [after - before for before, after in itertools.pairwise(times)]
    assert [statistics.mean(gaps), statistics.stdev(gaps)] == pytest.approx([0.02] * 2, rel=0.05)
    assert times[:9] == list(itertools.islice(arrival_times(50), 9))


@pytest.mark.parametrize(("concurrency", "expected"), [(3, 3), (None, 20)])
def test_only_a_stated_concurrency_holds_requests_back(concurrency, expected):
    async def run():
        sizes, in_flight, full = [], 0, asyncio.Event()

        async def send():
            nonlocal in_flight
            sizes.append(in_flight := in_flight + 1)
            if in_flight == expected:
                full.set()
            await full.wait()
            await asyncio.sleep(0)
            in_flight -= 1

        measured = await measure([Job(send, at / 1000) for at in range(20)], 20, concurrency)
        return measured.untimed, max(sizes)

    assert asyncio.run(run()) == (20, expected)


def test_a_request_waits_until_it_is_due(monkeypatch):
    events = []

    async def sleep(seconds):
        events.append(round(seconds / 1000))

    async def send():
        events.append("sent")

    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(measure([Job(send, 7000)], 1, None, is_shown=False))
    assert events == [7, "sent"]


def test_a_refusal_is_counted_but_a_fault_ends_the_load():
    def failing(error):
        async def send():
            raise error

        return Job(send, name="row 2")

    assert asyncio.run(measure([failing(SchedulerError("no"))], 1, 1)).errors == ["row 2: no"]
    with pytest.raises(KeyError):
        asyncio.run(measure([failing(KeyError()), Job(asyncio.Event().wait, 1000)], 2, 1))
