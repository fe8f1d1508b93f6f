"""A long input costs the event loop no line of Python for each of its parts."""

from functools import partial

import pytest

from sglang_ref_server.worker.generation.params import VLLM
from sglang_ref_server.worker.generation.transcript import TextFormat, Transcript
from tests.support.counting import lines_run
from tests.support.workers import (
    ENDLESS,
    bare_worker,
    generate,
    in_event_loop,
    outcomes,
    read,
    start,
    until,
)


@in_event_loop
async def test_an_abort_passes_over_unknown_ids():
    async with bare_worker() as worker:
        await worker.pausing.pause("in_place")
        tasks = [start(worker, name, **ENDLESS) for name in "ab"]
        await until(lambda: worker.engine.open_requests == 2)

        def abort_unknown(count):
            with pytest.raises(StopIteration):
                worker.abort_each(["x"] * count, VLLM).send(None)

        assert lines_run(partial(abort_unknown, 10_000)) < 1000
        await worker.abort_each(["a", "x", "b", "a"], VLLM)
        assert [outcomes(await task) for task in tasks] == [{0: ("abort", [])}] * 2


@in_event_loop
async def test_text_that_lags_costs_the_same_behind_a_longer_stop_string():
    async def cost(stop):
        (reply,) = await read(generate(worker, stop=[stop], max_new_tokens=300, stream=False))
        lagging = TextFormat(holds_by_length=True)
        transcript = Transcript(worker.deployment.tokenizer, lagging, reply.update.request)
        return lines_run(partial(transcript.add, reply.update))

    async with bare_worker() as worker:
        assert await cost("#" * 200) <= await cost("##")
