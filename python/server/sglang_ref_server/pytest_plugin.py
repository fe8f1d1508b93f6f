"""The pytest fixtures. Every pytest run in an environment loads this, so it imports little."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .testing import Server

_MOST_LOG_CHARACTERS = 20_000
_MOST_CALLS = 20
_REPORT_TIMEOUT_S = 2.0


class _SharedServer:
    """The server that a pytest process's tests take turns to use. Each xdist worker has its own."""

    def __init__(self) -> None:
        self._server: Server | None = None

    def clean(self) -> Server:
        """Return the server after a reset, or a new one if the last has died."""
        from sglang_scheduler import SchedulerError

        from .testing import Server, StartError

        if self._server is not None and self._server.is_running:
            with contextlib.suppress(SchedulerError):
                self._server.reset()
                return self._server
        self.close()
        try:
            self._server = Server()
        except StartError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        return self._server

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None


@pytest.fixture(scope="session")
def _sglang_shared_server() -> Iterator[_SharedServer]:
    with contextlib.closing(_SharedServer()) as shared:
        yield shared


@pytest.fixture
def sglang_server(request: pytest.FixtureRequest, _sglang_shared_server: _SharedServer) -> Server:
    """A sim worker on a free port, with no rules, no calls and an empty cache."""
    # The reset comes before each test, not after, so that it also clears the last test's late
    # calls.
    server = _sglang_shared_server.clean()
    _servers_of(request.node).append(server)
    return server


@pytest.fixture
def sglang_server_factory(request: pytest.FixtureRequest) -> Iterator[Callable[..., Server]]:
    """Starts servers of any model, recording or flags, as `Server` does. They end with the test."""
    from .testing import Server

    def start(*args: Any, **flags: Any) -> Server:
        server = servers.enter_context(Server(*args, **flags))
        _servers_of(request.node).append(server)
        return server

    with contextlib.ExitStack() as servers:
        yield start


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed:
        for server in _servers_of(item):
            report.sections.extend(section for section in _sections(server) if section[1])


def _servers_of(item: pytest.Item) -> list[Server]:
    # pytest 6 has no `item.stash`, so using that would break every run of it.
    servers: list[Server] = vars(item).setdefault("_sglang_servers", [])
    return servers


def _sections(server: Server) -> Iterator[tuple[str, str]]:
    from sglang_scheduler import SchedulerError

    yield f"sglang-ref-server log, {server.address}", server.log[-_MOST_LOG_CHARACTERS:]
    # The server may have died, or use TLS that we lack the files for. An error here would end the
    # whole pytest run.
    with contextlib.suppress(SchedulerError, ValueError, OSError):
        for worker in server.workers:
            calls = worker.journal.read(timeout_s=_REPORT_TIMEOUT_S)[-_MOST_CALLS:]
            yield f"sglang-ref-server journal, {worker.address}", "\n".join(map(str, calls))
