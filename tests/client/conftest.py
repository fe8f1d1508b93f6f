"""The client against a fake scheduler.

The tests here and in text/ also run where only the client is installed. Those that need the
reference server are in cli/, conformance/ and with_server/.
"""

import asyncio
import contextlib
import inspect
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from sglang_scheduler import AsyncSchedulerClient, AsyncStream, SchedulerClient
from sglang_scheduler.text import Tokenizer
from tests.support.fake_scheduler import FakeScheduler


class Blocking:
    """Gives an asyncio client or stream the blocking one's face, so that each test covers both."""

    def __init__(self, inner, loop):
        self._inner, self._loop = inner, loop

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if not callable(member):
            return member

        def call(*args, **kwargs):
            value = member(*args, **kwargs)
            if inspect.isawaitable(value):
                value = self._loop.run_until_complete(value)
            return Blocking(value, self._loop) if isinstance(value, AsyncStream) else value

        return call

    def __enter__(self):
        self.__aenter__()
        return self

    def __exit__(self, *exc_info):
        self.__aexit__(*exc_info)

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__anext__()
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture
def server():
    server = FakeScheduler()
    yield server
    server.stop()


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, server):
    with contextlib.ExitStack() as stack:
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        stack.callback(lambda: loop.run_until_complete(loop.shutdown_asyncgens()))

        def connect(target=server.address, **options):
            if request.param == "blocking":
                return stack.enter_context(SchedulerClient(target, **options))
            return stack.enter_context(Blocking(AsyncSchedulerClient(target, **options), loop))

        yield connect


@pytest.fixture
def client(connect, gpt2):
    return connect(tokenizer=gpt2)


@pytest.fixture(scope="session")
def gpt2_folder():
    names = ["tokenizer.json", "tokenizer_config.json"]
    return Path(snapshot_download("openai-community/gpt2", allow_patterns=names))


@pytest.fixture(scope="session")
def gpt2(gpt2_folder):
    return Tokenizer.load(gpt2_folder)
