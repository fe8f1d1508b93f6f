"""Fixtures import the server only when used: tests/client also runs where torch is absent."""

import signal

import pytest

pytest.register_assert_rewrite("tests.support")
# A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tiny model out of the user's cache, but the hub's and Go's downloads in it."""
    from sglang_ref_server.checkpoint import tiny

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(tiny.CACHE_VARIABLE, str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny():
    """A shared server. A test that changes its state, or counts on it, starts its own."""
    from tests.support.servers import serve

    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def stub(tiny):
    """Upstream's stub, connected to `tiny`."""
    from tests.support.upstream import connect

    with connect(tiny.address) as stub:
        yield stub
