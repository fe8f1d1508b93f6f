"""A prefill and a decode worker that meet in one event loop, with no socket between them."""

import asyncio
import contextlib
import dataclasses

import pytest

from sglang_ref_server.worker.errors import ErrorKind
from sglang_ref_server.worker.generation.params import Decode, Prefill
from tests.support.workers import (
    PROMPT,
    bare_worker,
    failure,
    in_event_loop,
    outcomes,
    start,
    until,
)

SAMPLED = {"temperature": 1, "max_new_tokens": 8}


class Pair:
    def __init__(self):
        self.spoil = lambda piece: piece

    async def transport(self, peer, query):
        assert peer == "127.0.0.1:1"
        async with contextlib.aclosing(self.first.disaggregation.rendezvous.fetch(query)) as pieces:
            async for piece in pieces:
                yield self.spoil(piece)

    def prefill(self, request_id="r", awaits_peer=True, **given):
        transfer = Prefill(room="7", room_field="room", awaits_peer=awaits_peer)
        return start(self.first, request_id, transfer=transfer, **given)

    def decode(self, room="7", host="127.0.0.1", **given):
        fields = {"host_field": "host", "port_field": "port", "scores_prompt": False}
        return start(self.second, transfer=Decode(room=room, host=host, port=1, **fields), **given)

    async def kv_is_ready(self):
        await until(lambda: self.first.disaggregation.report().unclaimed_rooms)

    async def decode_is_waiting(self):
        await until(lambda: self.second.disaggregation.report().running_fetches)


@contextlib.asynccontextmanager
async def pair(**flags):
    halves = Pair()
    async with (
        bare_worker(disaggregation_mode="prefill", **flags) as halves.first,
        bare_worker(
            transport=halves.transport, disaggregation_mode="decode", **flags
        ) as halves.second,
    ):
        yield halves
        for worker in (halves.first, halves.second):
            budget = worker.disaggregation._budget
            assert budget.free == worker.deployment.capacity.tokens, "KV was left behind"
            await until(lambda worker=worker: not worker.load().engine.used_tokens)


@pytest.mark.parametrize("first_to_come", ["prefill", "decode"])
@in_event_loop
async def test_either_half_may_come_first(first_to_come):
    async with bare_worker() as whole:
        expected = outcomes(await start(whole, seed=3, **SAMPLED))
    async with pair() as halves:
        if first_to_come == "prefill":
            prefill = halves.prefill(seed=3, **SAMPLED)
            await halves.kv_is_ready()
            assert not prefill.done()
            decode = halves.decode(**SAMPLED)
        else:
            decode = halves.decode(**SAMPLED)
            await halves.decode_is_waiting()
            prefill = halves.prefill(seed=3, **SAMPLED)
        assert outcomes(await decode) == expected, "the decode half takes over the seed"
        assert outcomes(await prefill) == {0: ("length", expected[0][1][:1])}
        assert halves.second.load().engine.computed_tokens == 8


@in_event_loop
async def test_a_later_decode_finds_its_room_by_the_prompt():
    async with pair() as halves:
        await halves.prefill(awaits_peer=False)
        error = await failure(halves.decode(room="", prompt=PROMPT[1:]))
        assert error.kind is ErrorKind.NOT_FOUND
        assert outcomes(await halves.decode(room=""))[0][0] == "length"


@pytest.mark.parametrize(("half", "missing"), [("prefill", "decode"), ("decode", "prefill")])
@in_event_loop
async def test_a_half_alone_times_out(half, missing):
    async with pair(disaggregation_timeout=0.01) as halves:
        error = await failure(getattr(halves, half)())
    assert error.kind is ErrorKind.TIMED_OUT
    assert error.message.startswith(f"no {missing} request came")


@in_event_loop
async def test_halves_with_different_prompts_both_hear_why():
    async with pair() as halves:
        calls = halves.prefill(), halves.decode(prompt=PROMPT[1:])
        for error in await asyncio.gather(*map(failure, calls)):
            assert error.kind is ErrorKind.WRONG_STATE and "differ in their prompts" in str(error)


@in_event_loop
async def test_a_prefill_that_waits_keeps_its_id_and_room_until_it_is_aborted():
    async with pair() as halves:
        prefill = halves.prefill()
        await halves.kv_is_ready()
        await until(lambda: not halves.first.load().open_requests)
        assert "already running" in (await failure(halves.prefill())).message
        assert (await failure(halves.prefill("other"))).message == "room: '7' is in use"
        assert await halves.first.abort("r")
        assert outcomes(await prefill)[0][0] == "abort"
        assert (await failure(halves.decode())).kind is ErrorKind.ABORTED


@in_event_loop
async def test_a_decode_that_leaves_fails_its_prefill():
    async with pair() as halves:
        await halves.first.pausing.pause("in_place")
        prefill, decode = halves.prefill(), halves.decode()
        await halves.decode_is_waiting()
        assert await halves.second.abort("r")
        assert outcomes(await decode) == {0: ("abort", [])}
        await halves.first.pausing.resume()
        assert (await failure(prefill)).message == "the decode worker left"


@in_event_loop
async def test_a_short_transfer_is_never_used():
    async with pair() as halves:
        halves.spoil = lambda piece: dataclasses.replace(piece, data=piece.data[1:])
        await halves.prefill(awaits_peer=False)
        assert (await failure(halves.decode())).kind is ErrorKind.DATA_LOSS


@in_event_loop
async def test_a_peer_that_is_not_listed_is_never_called():
    async with pair() as halves:
        assert (await failure(halves.decode(host="unlisted"))).message.startswith("host: ")


@in_event_loop
async def test_a_drain_waits_for_kv_that_was_promised():
    async with pair() as halves:
        await halves.prefill(awaits_peer=False)
        drain = asyncio.create_task(halves.first.drain(3600))
        await halves.first.stopping.wait()
        await halves.first.settled_load()
        assert not drain.done()
        assert outcomes(await halves.decode())[0][0] == "length"
        await drain
