"""A client behind a proxy variable, in a second event loop, and in another process."""

import asyncio
import pickle
import socket
import subprocess
import sys

import pytest
from grpc import StatusCode

from sglang_scheduler import (
    AdminClient,
    AsyncAdminClient,
    AsyncSchedulerClient,
    SchedulerClient,
    ServerError,
    UnsupportedError,
)
from sglang_scheduler._transport import is_local
from tests.support.fake_scheduler import A, chunk, sample


@pytest.fixture
def dead_proxy(monkeypatch):
    with socket.socket() as unheard:  # It is bound but does not listen, so it refuses.
        unheard.bind(("127.0.0.1", 0))
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{unheard.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        yield


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "dns:///127.0.0.1", "ipv4:127.0.0.1"])
def test_loopback_is_reached_without_the_proxy(dead_proxy, server, connect, host):
    server.play(*sample([A]))
    client = connect(server.address.replace("127.0.0.1", host), max_retries=0)
    assert client.generate([A]).completions[0].token_ids == [A]


def test_an_upload_to_loopback_needs_no_proxy(dead_proxy, server):
    with pytest.raises(UnsupportedError, match="enable-admin"):
        asyncio.run(AsyncAdminClient(server.address).update_weights(b"weights"))


def test_only_this_machine_is_local():
    local = ["127.8.0.1:1", "[::1]:1", "::1", "[::]:1", "0.0.0.0:1", "[::ffff:127.0.0.1]:1"]
    local += ["LocalHost.:1", "a.localhost", "dns:localhost:1", "ipv6:[::1]:1", "unix-abstract:a"]
    others = ["192.0.2.1:1", "[2001:db8::1]:1", "localhost.example:1", "notlocalhost:1"]
    others += ["dns://127.0.0.1/worker.example:1", "ipv4:127.0.0.1:1,192.0.2.1:1"]
    assert list(filter(is_local, local + others)) == local


def test_an_async_client_serves_one_event_loop_after_another(server, gpt2):
    async def texts():
        results = await asyncio.gather(
            *(client.score("a", "b") for _ in range(3)), return_exceptions=True
        )
        assert all(isinstance(each, UnsupportedError) for each in results)
        return (await client.generate("a")).completions[0].text

    server.play(*sample([A]))
    client = AsyncSchedulerClient(server.address, tokenizer=gpt2)
    assert [asyncio.run(texts()) for _ in range(3)] == ["a"] * 3
    asyncio.run(client.close())
    with pytest.raises(ServerError, match="the client is closed"):
        asyncio.run(client.generate("a"))


def test_a_stream_ends_with_its_event_loop(server):
    async def begin():
        stream = client.stream([A])
        await anext(stream)
        return stream

    server.play(chunk([A]), server.hang)
    client = AsyncSchedulerClient(server.address)
    stream = asyncio.run(begin())
    with pytest.raises(ServerError, match="event loop") as failure:
        asyncio.run(stream.result())
    assert failure.value.code is StatusCode.CANCELLED
    assert failure.value.partial.completions[0].token_ids == [A]
    asyncio.run(stream.close())
    asyncio.run(client.close())


def test_a_pickled_client_keeps_its_settings_and_connects_by_itself(server, gpt2):
    keys = []
    server.play(lambda c: keys.append(dict(c.invocation_metadata())["authorization"]), *sample([A]))
    with SchedulerClient(
        server.address, tokenizer=gpt2, api_key="k", protocol="sglang-smg"
    ) as used:
        used.generate("a")
        data = pickle.dumps(used)
        with (
            used.stream("a") as stream,
            pytest.raises(TypeError, match="its client and its result"),
        ):
            pickle.dumps(stream)
    with pickle.loads(data) as copy:
        assert (copy.generate("a").completions[0].text, copy.protocol()) == ("a", "sglang-smg")
    assert set(keys) == {"Bearer k"}


def test_every_kind_of_client_can_be_pickled(server):
    server.play(*sample([A]))
    used = AsyncSchedulerClient(server.address)
    asyncio.run(used.generate([A]))
    assert asyncio.run(pickle.loads(pickle.dumps(used)).generate([A])).completions
    with AdminClient(server.address) as admin, pytest.raises(UnsupportedError):
        pickle.loads(pickle.dumps(admin)).journal.read()
    assert pickle.loads(pickle.dumps(AsyncAdminClient(server.address, tls=True))).journal


FORKING = """
import asyncio, os, signal, sys
from sglang_scheduler import AsyncSchedulerClient, SchedulerError

client = AsyncSchedulerClient(sys.argv[1], protocol="sglang")

def in_a_fork():
    if os.fork() == 0:
        signal.alarm(30)
        try:
            print(asyncio.run(client.generate([1])).completions[0].token_ids, flush=True)
        except SchedulerError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

in_a_fork()
asyncio.run(client.generate([1]))
in_a_fork()
"""


def test_an_async_client_works_in_a_fork_or_says_what_to_do(server):
    server.play(*sample([A]))
    shown = subprocess.check_output([sys.executable, "-c", FORKING, server.address], text=True)
    before_use, after_use = shown.splitlines()
    assert before_use == f"[{A}]"
    assert '"spawn"' in after_use
