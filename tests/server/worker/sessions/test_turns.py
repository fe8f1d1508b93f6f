"""The rules of sessions, on a worker without a front end."""

import asyncio
import random
from array import array

import pytest

from sglang_ref_server.worker import limits
from sglang_ref_server.worker.errors import CallError, ErrorKind
from sglang_ref_server.worker.generation.params import Grammar, TurnParams
from sglang_ref_server.worker.sessions.history import Turn, TurnTree
from tests.support.workers import (
    ENDLESS,
    bare_worker,
    failure,
    generate,
    in_event_loop,
    outcomes,
    read,
    until,
)

FIRST, MORE = tuple(range(40, 50)), (70, 71)


def turn(worker, name, prompt=MORE, after=None, session="s", options=(), **given):
    params = TurnParams(session_id=session, parent_id=after, **given)
    return generate(worker, name, prompt, turn=params, **dict(options))


async def said(replies):
    """The whole prompt that the engine got, and the output."""
    last = (await read(replies))[-1]
    return last.update.request.prompt, tuple(token.token_id for token in last.output)


async def refusal(replies):
    return (await failure(read(replies))).message


async def begun(worker, *arguments, **given):
    """A turn that is under way, and ends only when it is aborted."""
    replies = turn(worker, *arguments, options=ENDLESS, **given)
    await anext(replies)
    return replies


def slow_worker():
    return bare_worker(sim_decode_ms=2)


@in_event_loop
async def test_any_tree_of_turns_has_the_histories_of_plain_lists():
    rng = random.Random(0)
    async with bare_worker(page_size=1) as worker:
        worker.sessions.open("s")
        known, scored = {}, {"logprobs": True, "top_logprobs": 2}
        for _ in range(40):
            name, after = str(rng.randrange(12)), rng.choice([None, *known, *known])
            own = tuple(rng.choices(FIRST, k=rng.randint(1, 5)))
            offset, drops = rng.choice([0, 0, 3, 9, -2, -99, 999]), rng.random() < 0.3
            prompt, output = known.get(after, ((), ()))
            history = (prompt if drops else prompt + output)[: offset or None]
            given = {"offset": offset, "drops_previous_output": drops, "options": scored}
            last = (await read(turn(worker, name, own, after, **given)))[-1]
            whole = (await read(generate(worker, prompt=history + own, **scored)))[-1]
            assert last.update.request.prompt == history + own and last.output == whole.output
            assert last.update.cached_tokens >= len(history) - 1
            known[name] = history + own, tuple(token.token_id for token in last.output)


@in_event_loop
async def test_a_later_turn_loses_its_bos_and_may_be_empty():
    async with bare_worker() as worker:
        bos = worker.deployment.tokenizer.bos_token_id
        worker.sessions.open("s")
        prompt, output = await said(turn(worker, "a", (bos, *FIRST)))
        assert prompt == (bos, *FIRST)
        later, _ = await said(turn(worker, "b", (bos, bos, 9), "a"))
        assert later == (*prompt, *output, bos, 9)
        for empty in ((), ""):
            assert (await said(turn(worker, "c", empty, "a")))[0] == prompt + output
        assert await refusal(turn(worker, "d", ())) == "prompt: the prompt is empty"


@in_event_loop
async def test_the_history_counts_against_the_context_and_only_lowers_a_limit():
    async with bare_worker(context_length=20) as worker:
        worker.sessions.open("s")
        await said(turn(worker, "a", FIRST))
        fits = {"max_new_tokens": 10, "limit_must_fit": True}
        assert len((await said(turn(worker, "b", MORE, "a", options=fits)))[1]) == 4
        assert "has 24 tokens, but the limit is 19" in await refusal(turn(worker, "c", FIRST, "a"))
        assert "has no turn 'c'" in await refusal(turn(worker, "d", MORE, "c"))


@in_event_loop
async def test_vectors_stay_at_their_tokens_and_cannot_be_cut():
    async with bare_worker("tiny") as worker:
        rng, width = random.Random(0), worker.deployment.capabilities.hidden_size
        vectors = {"input_embeds": [rng.gauss(0, 1) for _ in range(width * len(FIRST))]}
        worker.sessions.open("s")
        await said(turn(worker, "a"))
        await said(turn(worker, "b", FIRST, "a", options=vectors))
        for offset, places in ((0, [(6, 16)]), (16, [(6, 16)]), (6, [])):
            request = (await read(turn(worker, "c", MORE, "b", offset=offset)))[-1].update.request
            assert [(each.start, each.end) for each in request.conditioning.inserts] == places
        assert "offset: it cuts through" in await refusal(turn(worker, "d", MORE, "b", offset=15))


@in_event_loop
async def test_an_aborted_turn_can_be_continued_but_not_a_running_or_an_abandoned_one():
    async with slow_worker() as worker:
        worker.sessions.open("s")
        aborted, left = await begun(worker, "a", FIRST), await begun(worker, "b")
        assert "turn 'a' has not finished" in await refusal(turn(worker, "c", MORE, "a"))
        await left.aclose()
        await worker.abort("a")
        _, output = await said(aborted)
        assert (await said(turn(worker, "c", MORE, "a")))[0] == FIRST + output + MORE
        assert "has no turn 'b'" in await refusal(turn(worker, "d", MORE, "b"))


@in_event_loop
async def test_replace_drops_what_continued_a_turn_and_aborts_what_still_runs():
    async with slow_worker() as worker:
        worker.sessions.open("s")
        for name, after in (("a", None), ("b", "a"), ("c", "b"), ("other", None)):
            await said(turn(worker, name, MORE, after))
        bad = {"grammar": Grammar("regex", "regex", "(")}
        assert "regex" in await refusal(turn(worker, "x", MORE, "a", replaces=True, options=bad))
        running = await begun(worker, "d", MORE, "c")  # The refused turn has dropped nothing.
        await said(turn(worker, "e", MORE, "a", replaces=True))
        assert (await read(running))[-1].update.finish.reason == "abort"
        for name in "bcd":
            assert "has no turn" in await refusal(turn(worker, "x", MORE, name))
        await said(turn(worker, "f", MORE, "other"))

        parent = asyncio.create_task(said(await begun(worker, "g", MORE, "e")))
        prompt, _ = await said(turn(worker, "h", MORE, "g", replaces=True))
        assert prompt == sum(await parent, ()) + MORE
        await said(turn(worker, "i", replaces=True))
        assert "has no turn" in await refusal(turn(worker, "x", MORE, "a"))


@in_event_loop
async def test_a_streaming_session_grows_by_one_turn_at_a_time_and_can_be_forked():
    async with slow_worker() as worker:
        worker.sessions.open("s", is_streaming=True)
        assert "no finished turn" in await refusal(turn(worker, "x", offset=-1))
        first = sum(await said(turn(worker, "a", FIRST, shares_history=True)), ())
        second = sum(await said(turn(worker, "b")), ())
        assert second[:-4] == first + MORE
        running = await begun(worker, "c")
        assert "one turn at a time" in await refusal(turn(worker, "x"))
        assert (await said(turn(worker, "fork", MORE, "a", offset=-4)))[0] == FIRST + MORE
        await worker.abort("c")
        await read(running)
        assert (await said(turn(worker, "d", MORE, "b")))[0] == second + MORE
        for field, given in [
            ("offset", {"offset": 1}),
            ("offset", {"offset": -5}),
            ("replace", {"replaces": True}),
            ("drop_previous_output", {"drops_previous_output": True}),
            ("rid", {"after": "a"}),
            ("rid", {"after": "fork", "offset": -1}),
        ]:
            assert (await refusal(turn(worker, "x", **given))).startswith(f"session_params.{field}")


@in_event_loop
async def test_a_close_or_a_reset_forgets_a_session_and_lets_its_running_turn_go_on():
    async with slow_worker() as worker:
        worker.sessions.open("s")
        running = turn(worker, "a")
        await anext(running)
        worker.sessions.close("s")
        worker.sessions.open("s")
        assert len((await said(running))[1]) == 4
        assert "has no turn 'a'" in await refusal(turn(worker, "b", MORE, "a"))
        await worker.reset()
        assert "session 's' does not exist" in await refusal(turn(worker, "b"))


def is_open(worker, name):
    try:
        return bool(worker.sessions.find(name))
    except CallError:
        return False


@in_event_loop
async def test_only_an_idle_session_times_out(monkeypatch):
    async with slow_worker() as worker:
        worker.sessions.open("longest", timeout_s=limits.SESSION_IDLE_SECONDS)
        with pytest.raises(CallError, match="timeout: must be from 0 to 86400"):
            worker.sessions.open("x", timeout_s=limits.SESSION_IDLE_SECONDS + 1)
        worker.sessions.open("s", timeout_s=0)
        running = await begun(worker, "a")
        monkeypatch.setattr(limits, "SESSION_DEFAULT_IDLE_SECONDS", 0.01)
        worker.sessions.open("idle")
        await until(lambda: not is_open(worker, "idle"))
        assert is_open(worker, "s")
        await running.aclose()
        await until(lambda: not is_open(worker, "s"))
        assert is_open(worker, "longest")


@in_event_loop
async def test_the_limits_on_sessions_and_on_what_they_keep(monkeypatch):
    async with bare_worker() as worker:
        names = [worker.sessions.open(None) for _ in range(limits.SESSIONS)]
        with pytest.raises(CallError, match="4096 sessions are open"):
            worker.sessions.open("s")
        worker.sessions.close(names[0])
        worker.sessions.open("s")

        with monkeypatch.context() as patch:
            patch.setattr(limits, "SESSION_TURNS", 2)
            await said(turn(worker, "a"))
            await said(turn(worker, "a", MORE, "a"))  # The first is kept, though without a name.
            assert "3 turns with this one" in await refusal(turn(worker, "c"))
            await said(turn(worker, "a", replaces=True))

        # A turn like the first, but for its output, just fits.
        room = 2 * worker.sessions.find("s").size_bytes - 4 * 4
        monkeypatch.setattr(limits, "SESSION_BYTES", room)
        monkeypatch.setattr(limits, "ALL_SESSIONS_BYTES", room)
        assert f"{room + 4} bytes" in await refusal(turn(worker, "b", (*MORE, 5), "a"))
        error = await failure(read(turn(worker, "b", (*MORE, 5), session=names[1])))
        assert error.kind is ErrorKind.EXHAUSTED
        await said(turn(worker, "b", MORE, "a"))
        worker.sessions.close("s")
        await said(turn(worker, "b", (*MORE, 5), session=names[1]))


@in_event_loop
async def test_branches_share_their_history():
    async with bare_worker() as worker:
        worker.sessions.open("s")
        await said(turn(worker, "root", FIRST * 100))
        before = worker.sessions.find("s").size_bytes
        for branch in range(3):
            await said(turn(worker, str(branch), MORE, "root", offset=900 + branch))
        assert worker.sessions.find("s").size_bytes - before < before / 2


@in_event_loop
async def test_a_batch_reads_the_history_that_it_continues_once(monkeypatch):
    async with bare_worker() as worker:
        worker.sessions.open("s")
        history = sum(await said(turn(worker, "a", FIRST)), ())
        readings, real = [], Turn.history
        monkeypatch.setattr(Turn, "history", lambda each: readings.append(each) or real(each))
        batch = (said(turn(worker, str(each), MORE, "a", offset=each)) for each in range(1, 9))
        prompts = [prompt for prompt, _ in await asyncio.gather(*batch)]
        assert prompts == [history[:each] + MORE for each in range(1, 9)]
        assert len(readings) == 1


@in_event_loop
async def test_each_of_several_samples_is_a_turn_and_their_prompt_is_kept_once():
    async with bare_worker() as worker:
        worker.sessions.open("s")
        several, long = {"n": 3, "temperature": 1}, FIRST * 100
        samples = outcomes(await read(turn(worker, "a", long, options=several)))
        assert worker.sessions.find("s").size_bytes < 2 * 4 * len(long)
        for index, (_, output) in samples.items():
            assert (await said(turn(worker, "b", MORE, f"a_{index}")))[0] == (*long, *output, *MORE)
        bare = turn(worker, "b", MORE, "a_1", drops_previous_output=True)
        assert (await said(bare))[0] == long + MORE
        worker.sessions.open("t", is_streaming=True)
        assert "n: must be 1" in await refusal(turn(worker, "a", session="t", options=several))


def test_the_longest_chain_is_read_and_dropped_without_recursion():
    tree = TurnTree()
    for at in range(limits.SESSION_TURNS):
        prompt = Turn(str(at), tree.latest, at, array("I"), at, ())
        tree.add(prompt, str(at), array("I", [at]), is_shared=False)
    assert tree.latest.history() == (tuple(range(limits.SESSION_TURNS)), ())
    tree.drop_descendants(None)
    assert (len(tree), tree.size_bytes, tree.latest) == (0, 0, None)


@in_event_loop
async def test_half_of_a_disaggregated_pair_opens_no_session():
    async with bare_worker(disaggregation_mode="decode") as worker:
        with pytest.raises(CallError, match="only half of a dialogue"):
            worker.sessions.open("s")
