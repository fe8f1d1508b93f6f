"""The asyncio client of `sglang-ref-server`'s admin service."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from sglang_scheduler import _journal_wait
from sglang_scheduler._aio_connection import AsyncConnection
from sglang_scheduler._journal_wait import LAST_LOOK_TIMEOUT_S, WAIT_TIMEOUT_S
from sglang_scheduler._session import Session
from sglang_scheduler._transport import QUERY_TIMEOUT_S, Endpoint
from sglang_scheduler._wire import admin
from sglang_scheduler.errors import ServerError
from sglang_scheduler.journal import Call, CallState
from sglang_scheduler.options import Tls
from sglang_scheduler.script import Rule

if TYPE_CHECKING:
    from typing_extensions import Self


class AsyncJournal:
    """A worker's latest calls, in order of arrival."""

    def __init__(self, connection: AsyncConnection) -> None:
        self._io = connection

    async def read(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> list[Call]:
        """Return the calls as they stand, open ones included."""
        return await self._io.call(admin.read_journal(), timeout_s)

    async def wait_for(
        self, count: int, state: CallState = "ended", *, timeout_s: float | None = WAIT_TIMEOUT_S
    ) -> list[Call]:
        """Wait until at least `count` calls have "ended", have "arrived" or are "stalled".

        Return all that are in that state, or raise `JournalTimeoutError`.
        """
        try:
            return await self._io.run(_journal_wait.wait(count, state), timeout_s)
        except ServerError as error:
            plan = _journal_wait.last_look(error, count, state)
            return await self._io.run(plan, LAST_LOOK_TIMEOUT_S)


class AsyncAdminClient:
    """`AdminClient` for asyncio. It belongs to the event loop that first uses it."""

    def __init__(
        self, address: str, *, tls: bool | Tls = False, metadata: Mapping[str, str] | None = None
    ) -> None:
        endpoint = Endpoint(address, tls, metadata, max_retries=0, shares_socket=False)
        self._io = AsyncConnection(endpoint, Session(None, None))
        self.journal = AsyncJournal(self._io)

    async def script(self, *rules: Rule, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Replace the rules, and start their counts again. With none, the worker behaves."""
        await self._io.call(admin.set_script(rules), timeout_s)

    async def release_stalls(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> int:
        """Let the calls that are stalled now go on, and return their number."""
        return await self._io.call(admin.release_stalls(), timeout_s)

    async def reset(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Abort every call, and empty the script, the journal and the prefix cache."""
        await self._io.call(admin.reset(), timeout_s)

    async def close(self) -> None:
        """Disconnect. Calls in progress, and any later ones, fail with CANCELLED."""
        await self._io.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
