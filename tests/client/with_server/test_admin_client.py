"""Both admin clients, against a real worker."""

import asyncio
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from sglang_scheduler import (
    AdminClient,
    AsyncAdminClient,
    JournalTimeoutError,
    Rule,
    ServerError,
    UnsupportedError,
)
from sglang_scheduler.proto.admin import admin_pb2


def test_a_rule_has_a_keyword_for_each_field_of_the_schema():
    keywords = {field.name for field in dataclasses.fields(Rule)} - {"text", "tokens"}
    assert keywords == set(admin_pb2.Rule.DESCRIPTOR.fields_by_name) - {"outputs"}


@pytest.mark.parametrize(
    ("output", "texts"),
    [
        ({"text": "ab"}, ["ab", "ab"]),
        ({"text": ""}, ["", ""]),
        ({"text": ["ab", "c"]}, ["ab", "c"]),
        ({"tokens": [97, 98]}, ["ab", "ab"]),
        ({"tokens": [[97, 98], [99]]}, ["ab", "c"]),
    ],
    ids=str,
)
def test_an_output_is_for_all_samples_or_for_each(sglang_server, output, texts):
    sglang_server.script(Rule(**output))
    result = sglang_server.client().generate("hi", n=2)
    assert [completion.text for completion in result.completions] == texts


def test_a_call_holds_what_was_sent(sglang_server):
    sglang_server.script(Rule(prompt="hi", tokens=[1, 2, 3]))
    client = sglang_server.client(metadata={"x-team": "blue"})
    client.generate("hi", request_id="first", top_k=5)
    client.generate([7], max_new_tokens=1)
    call, unscripted = sglang_server.journal.wait_for(2)
    assert (call.number, call.rpc, call.request_id) == (1, "Generate", "first")
    assert (call.prompt, call.prompt_ids, call.output_tokens) == ("hi", (104, 105), 3)
    assert call.request["sampling_params"]["top_k"] == 5
    assert call.metadata["x-team"] == "blue"
    assert (call.rule, unscripted.rule) == (0, None)


def test_waiting_gives_only_the_calls_in_that_state(sglang_server):
    journal, client = sglang_server.journal, sglang_server.client()
    sglang_server.script(Rule(prompt="slow", stall_after_tokens=0))
    with client.stream("slow"):
        (slow,) = journal.wait_for(1, "stalled")
        client.generate("quick", max_new_tokens=1)
        (quick,) = journal.wait_for(1)
        assert (slow.prompt, quick.prompt) == ("slow", "quick")
        assert journal.wait_for(1, "stalled") == [slow]
        assert journal.wait_for(2, "arrived") == list(journal) == [slow, quick]
        assert (len(journal), journal[-1], journal[:1]) == (2, quick, [slow])


def test_a_wait_that_times_out_shows_the_journal(sglang_server):
    with pytest.raises(JournalTimeoutError, match="1 ended call, but the journal is empty"):
        sglang_server.journal.wait_for(1, timeout_s=0.01)
    sglang_server.script(Rule(stall_after_tokens=0))
    with sglang_server.client().stream("hi", request_id="mine"):
        stalled = sglang_server.journal.wait_for(1, "stalled")
        with pytest.raises(JournalTimeoutError, match=r"has 0\. .*\n.*'mine'.*stalled") as raised:
            sglang_server.journal.wait_for(1, timeout_s=0.01)
    assert pickle.loads(pickle.dumps(raised.value)).calls == stalled


def test_a_dropped_connection_spares_a_wait(sglang_server):
    sglang_server.script(Rule(text="abc", stall_after_tokens=1, drop_after_tokens=2))
    with ThreadPoolExecutor() as threads, sglang_server.client().stream("hi") as events:
        waiting = threads.submit(sglang_server.journal.wait_for, 1)
        sglang_server.journal.wait_for(1, "stalled")
        sglang_server.release_stalls()
        with pytest.raises(ServerError, match="UNAVAILABLE"):
            events.result()
        assert [call.outcome for call in waiting.result()] == ["fault"]


def test_bad_arguments_are_named(sglang_server):
    with pytest.raises(TypeError, match="each Rule as an argument"):
        sglang_server.script([Rule()])
    with pytest.raises(ValueError, match="state must be one of ended, arrived, stalled"):
        sglang_server.journal.wait_for(1, "finished")
    with pytest.raises(ValueError, match="count must be from 0"):
        sglang_server.journal.wait_for(-1)
    with pytest.raises(ServerError, match="tokens") as raised:
        sglang_server.script(Rule(tokens=[10**6]))
    assert raised.value.code is grpc.StatusCode.INVALID_ARGUMENT


def test_a_server_without_the_service_is_told_apart(sglang_server_factory):
    address = sglang_server_factory(enable_admin=False).address
    with AdminClient(address) as admin, pytest.raises(UnsupportedError, match="--enable-admin"):
        admin.journal.wait_for(1)


def test_the_async_client_does_the_same(sglang_server):
    async def main():
        async with AsyncAdminClient(sglang_server.address) as admin:
            await admin.script(Rule(text="late", stall_after_tokens=0))
            reply = asyncio.create_task(sglang_server.async_client().generate("hi"))
            await admin.journal.wait_for(1, "stalled")
            with pytest.raises(JournalTimeoutError, match="stalled"):
                await admin.journal.wait_for(1, timeout_s=0.01)
            assert await admin.release_stalls() == 1
            assert (await reply).completions[0].text == "late"
            assert [call.outcome for call in await admin.journal.wait_for(1)] == ["finished"]
            await admin.reset()
            assert await admin.journal.read() == []

    asyncio.run(main())


def test_the_two_clients_have_the_same_methods():
    blocking, other = ({n for n in vars(c) if n[0] != "_"} for c in (AdminClient, AsyncAdminClient))
    assert blocking == other


def test_a_backend_that_the_device_lacks_is_refused(sglang_server):
    with pytest.raises(ServerError, match="backend: 'mpi'"):
        sglang_server.admin.init_weights_group("127.0.0.1", 1, backend="mpi")
