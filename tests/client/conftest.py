"""The client against a fake scheduler.

The tests here and in text/ also run where only the client is installed. Those that need the
reference server are in cli/, conformance/ and with_server/.
"""

import asyncio
import contextlib

import pytest

from sglang_scheduler import AsyncSchedulerClient, SchedulerClient
from sglang_scheduler.text import Tokenizer
from tests.support import gpt2_stand_in
from tests.support.blocking import Blocking
from tests.support.fake_scheduler import FakeScheduler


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
def gpt2_folder(tmp_path_factory):
    return gpt2_stand_in.write(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def gpt2(gpt2_folder):
    return Tokenizer.load(gpt2_folder)
