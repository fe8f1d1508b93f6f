"""Fixtures import the server only when used: tests/client also runs where torch is absent."""

import gc
import os
import signal
import subprocess
from functools import cache

import pytest
from huggingface_hub import constants as hub_settings

collect_ignore = ["engines"]  # They run only when named, as by `make test-engines`.
pytest.register_assert_rewrite("tests.support")
# A shell's background job ignores Ctrl-C, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests' bare gRPC channels would obey https_proxy even for loopback.
os.environ["no_grpc_proxy"] = "127.0.0.1,localhost"  # noqa: SIM112
# With a test process on each core, torch's own threads would only wait for each other.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking through torch and transformers again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)  # They import more of themselves later.
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton reports its objects as leaked at exit.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A test of the quick tier finds the hub offline and its cache empty, and uv offline too.

    A hook, unlike a fixture, also covers the shared fixtures that the test sets up.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not any(map(item.get_closest_marker, ("interop", "slow"))):
            empty = str(item.config.rootpath / "build" / "empty-hub-cache")
            # The library has read its variables already, but other processes have not.
            patch.setattr(hub_settings, "HF_HUB_OFFLINE", True)
            patch.setattr(hub_settings, "HF_HUB_CACHE", empty)
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setenv("HF_HUB_CACHE", empty)
            patch.setenv("UV_OFFLINE", "1")
        return (yield)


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


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A recipe's folder, by name. It is shared, so a test that changes it makes a copy."""
    from tests.support.checkpoints import write_checkpoint

    return cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def go_program(tmp_path_factory):
    """Builds the program in a folder of the Go module, once."""
    from tests.support.paths import GO

    @cache
    def build(package):
        program = tmp_path_factory.mktemp("go") / "program"
        command = ["go", "build", "-buildvcs=false", "-o", program]
        subprocess.run(command, cwd=GO / package, check=True)
        return program

    return build
