"""After SIGKILL a client raises with its partial output, and reconnects to the next server."""

import asyncio
import contextlib
import pickle
import subprocess

import grpc
import pytest

from sglang_ref_server.testing import Server
from sglang_scheduler import ServerError
from tests.support.blocking import Blocking

ENDLESS = {"max_new_tokens": None, "ignore_eos": True}


def test_each_client_keeps_its_output_and_finds_the_next_server(go_clients, monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", "stray")  # A test's server does not inherit it.
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        first = stack.enter_context(Server(sim_decode_ms=5))
        command = [go_clients, "-outlive", "-target", first.address]
        go = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(go.kill)
        clients = [first.client(), stack.enter_context(Blocking(first.async_client(), loop))]
        assert go.stdout.readline() == "streaming\n"
        streams = [client.stream("Hi", **ENDLESS) for client in clients]
        heard = [[next(stream)] for stream in streams]

        first.kill()
        for stream, deltas in zip(streams, heard, strict=True):
            with pytest.raises(ServerError) as failure:
                deltas.extend(stream)
            assert failure.value.code is grpc.StatusCode.UNAVAILABLE
            (sample,) = pickle.loads(pickle.dumps(failure.value)).partial.completions
            assert sample.token_ids == [i for delta in deltas for i in delta.token_ids]
            assert sample.text == "".join(delta.text for delta in deltas)
            assert sample.finish_reason is None
        code, tokens_heard, tokens_kept = go.stdout.readline().split()
        assert (code, tokens_kept) == ("Unavailable", tokens_heard)

        stack.enter_context(Server(port=first.address.rpartition(":")[2]))
        for client in clients:
            client.wait_until_ready()
            assert (
                client.generate("Hi", max_new_tokens=2, ignore_eos=True).usage.completion_tokens
                == 2
            )
        assert go.stdout.readline() == "2\n"
