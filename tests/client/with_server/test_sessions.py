"""`client.sessions`, on both protocols that have them."""

import asyncio

import pytest
from grpc import StatusCode

from sglang_scheduler import (
    AdminClient,
    AsyncSchedulerClient,
    Delta,
    Rule,
    SchedulerClient,
    ServerError,
    UnsupportedError,
)
from tests.support.servers import serve

OPTIONS = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True, "top_logprobs": 2}
FIRST, MORE = list(b"Once upon a time"), list(b" and")


@pytest.fixture(scope="module")
def sim():
    flags = {"protocol": "sglang-api-v1", "http_port": 0, "enable_admin": True, "page_size": 1}
    with serve("sim", **flags) as server, AdminClient(server.address) as server.admin:
        yield server


@pytest.fixture(params=["address", "http_url"])
def target(request, sim):
    sim.admin.reset()
    return getattr(sim, request.param)


@pytest.fixture
def client(target):
    with SchedulerClient(target) as client:
        yield client


def ids(result):
    return result.completions[0].token_ids


def test_a_turn_equals_its_history_sent_whole(client):
    with client.sessions.open() as session:
        first = session.generate(FIRST, **OPTIONS)
        history = FIRST + ids(first)
        for prompt, given, whole in [
            (MORE, {}, history + MORE),
            (MORE, {"offset": 4}, FIRST[:4] + MORE),
            (MORE, {"offset": -2}, history[:-2] + MORE),
            (MORE, {"drop_previous_output": True}, FIRST + MORE),
        ]:
            turn = session.generate(prompt, after=first, **given, **OPTIONS)
            assert turn.completions == client.generate(whole, **OPTIONS).completions
            assert turn.usage.prompt_tokens == len(whole)
            assert turn.usage.cached_tokens >= len(whole) - len(prompt) - 1
    with pytest.raises(ServerError, match="does not exist"):
        session.generate(MORE, after=first)
    session.close()


def test_a_turn_of_text_streams_and_is_continued_by_its_id(client):
    with client.sessions.open(session_id="s") as session:
        with session.stream("Once", **OPTIONS) as stream:
            text = "".join(event.text for event in stream if isinstance(event, Delta))
        turn = session.generate(" and", after=stream.request_id, **OPTIONS)
        assert turn.completions == client.generate(f"Once{text} and", **OPTIONS).completions
        with pytest.raises(ServerError, match="still open"):
            client.sessions.open(session_id=session.session_id)


def test_over_http_the_history_may_be_the_whole_prompt(sim):
    with SchedulerClient(sim.http_url) as client, client.sessions.open() as session:
        first = session.generate("Once", **OPTIONS)
        again = session.generate("", after=first, drop_previous_output=True, **OPTIONS)
        assert again.completions == first.completions


def test_a_streamed_turn_keeps_its_id_rather_than_lower_its_limit(sim):
    with SchedulerClient(sim.http_url) as client, client.sessions.open() as session:
        stream = session.stream("Once", max_new_tokens=10**8)
        with pytest.raises(ServerError, match="Requested token count exceeds"):
            stream.result()


def test_an_aborted_turn_is_continued_from_where_it_ended(client, sim):
    sim.admin.script(Rule(stall_after_tokens=2, times=1))
    with client.sessions.open() as session, session.stream(FIRST, **OPTIONS) as stream:
        next(stream)
        client.abort(stream.request_id)
        cut = stream.result()
        turn = session.generate(MORE, after=cut, **OPTIONS)
        assert cut.completions[0].finish_reason == "abort"
        assert turn.completions == client.generate(FIRST + ids(cut) + MORE, **OPTIONS).completions


def test_the_asyncio_client_has_the_same_dialogue(client, target):
    async def dialogue():
        async with AsyncSchedulerClient(target) as other:
            async with other.sessions.open() as session:
                first = await session.generate(FIRST, **OPTIONS)
                second = await session.stream(MORE, after=first, **OPTIONS).result()
            with pytest.raises(ServerError, match="does not exist"):
                await session.generate(MORE)
            session = await other.sessions.open(idle_timeout_s=60)
            await session.generate(MORE)
            await session.close()
            return first, second

    first, second = asyncio.run(dialogue())
    assert second.completions == client.generate(FIRST + ids(first) + MORE, **OPTIONS).completions


def test_a_turn_is_never_sent_twice(client, sim):
    with client.sessions.open() as session:
        sim.admin.script(Rule(status="UNAVAILABLE", times=2))
        with pytest.raises(ServerError) as caught:
            session.generate(FIRST)
        assert caught.value.code is StatusCode.UNAVAILABLE and len(sim.admin.journal) == 1
        client.generate(FIRST, **OPTIONS)
        assert len(sim.admin.journal) == 3


def test_the_idle_timeout_reaches_the_server(client):
    with pytest.raises(ServerError, match="timeout: must be from 0 to 86400"):
        client.sessions.open(idle_timeout_s=86_401)


def test_a_failed_close_does_not_hide_the_error_that_ended_the_block(client):
    with pytest.raises(KeyError), client.sessions.open():
        client.close()
        raise KeyError


def test_what_a_turn_cannot_take_is_refused_before_it_is_sent(sim):
    with SchedulerClient(sim.address) as client, client.sessions.open() as session:
        for options, problem in [
            ({"after": 5}, "after must be"),
            ({"after": "a", "offset": 0}, "offset must not be 0"),
            ({"offset": 2}, "offset needs after"),
            ({"drop_previous_output": True}, "drop_previous_output needs after"),
            ({"n": 2}, "n must be 1"),
            ({"prompt_logprobs": True}, "prompt_logprobs needs"),
        ]:
            with pytest.raises((TypeError, ValueError), match=problem):
                session.generate(FIRST, **options)
        with pytest.raises(ValueError, match="at least one token"):
            session.generate("")


def test_other_protocols_refuse_sessions_by_name(tiny):
    refusal = pytest.raises(UnsupportedError, match="sglang cannot honour sessions")
    with SchedulerClient(tiny.address) as client, refusal:
        client.sessions.open()
