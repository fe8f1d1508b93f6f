"""`Server`, outside the fixtures."""

import asyncio
import subprocess
import sys

import pytest

from sglang_ref_server.testing import Rule, Server, StartError
from sglang_scheduler import SchedulerClient, ServerError
from tests.support.servers import eventually


def test_each_worker_has_its_own_script_and_journal_and_the_flags():
    with Server(workers=2, context_length=64, served_model_name="two words") as server:
        assert server.facts["model"] == "two words"
        for worker in server.workers:
            worker.script(Rule(text=worker.address))
        for worker in server.workers:
            client = worker.client()
            assert client.generate("hi").completions[0].text == worker.address
            assert client.model_info().max_context_length == 64
            assert len(worker.journal.wait_for(1)) == 1
        server.reset()
        assert [len(worker.journal) for worker in server.workers] == [0, 0]
        client = server.workers[1].client()
    assert not server.is_running
    with pytest.raises(ServerError, match="the client is closed"):
        client.health()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"no_such_flag": 1}, r"status 2\n(?s:.*)--no-such-flag"),
        ({"start_timeout_s": 0}, "not ready within start_timeout_s"),
        ({"exact_quirks": True}, "--exact-quirks': needs a --protocol other than sglang"),
    ],
)
def test_a_failed_start_says_why(flags, message):
    with pytest.raises(StartError, match=message):
        Server(**flags)


def test_a_flood_of_output_blocks_nothing_and_is_kept(tmp_path, monkeypatch):
    flood = "import sys\nfor out in sys.stdout, sys.stderr: print('~' * 200_000, file=out)\n"
    (tmp_path / "sitecustomize.py").write_text(flood)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Server() as server:
        assert server.client().health()
    assert server.log.count("~") == 400_000


def test_stopping_aborts_a_stalled_call():
    with Server() as server:
        server.script(Rule(stall_after_tokens=0))
        events = server.client().stream("hi")
        server.journal.wait_for(1, "stalled")
        server.stop(grace_s=0.1)
        assert events.result().completions[0].finish_reason == "abort"


def test_a_client_never_retries(sglang_server):
    sglang_server.script(Rule(times=1, status="UNAVAILABLE"))
    with pytest.raises(ServerError, match="UNAVAILABLE"):
        sglang_server.client().generate("hi")


def test_an_async_client_is_closed_after_its_loop(sglang_server):
    client = sglang_server.async_client()
    assert asyncio.run(client.health())
    sglang_server.reset()
    with pytest.raises(ServerError, match="the client is closed"):
        asyncio.run(client.health())


def test_an_async_client_is_closed_from_within_its_loop(sglang_server):
    async def main():
        sglang_server.script(Rule(stall_after_tokens=0))
        client = sglang_server.async_client()
        reply = asyncio.create_task(client.generate("hi"))
        await asyncio.to_thread(sglang_server.journal.wait_for, 1, "stalled")
        sglang_server.reset()
        await asyncio.gather(reply, return_exceptions=True)
        with pytest.raises(ServerError, match="the client is closed"):
            await client.health()

    asyncio.run(main(), debug=True)


def test_the_server_ends_with_a_killed_parent():
    code = """from sglang_ref_server.testing import Server
server = Server()
print(server.address, flush=True)
input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, "-c", code], **pipes) as parent,
        SchedulerClient(parent.stdout.readline(), max_retries=0) as client,
    ):
        assert client.health()
        parent.kill()

        def is_gone():
            try:
                client.health()
            except ServerError as error:
                return "connect" in error.message

        assert eventually(is_gone)
