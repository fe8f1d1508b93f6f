"""The blocking client of `sglang-ref-server`'s admin service."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, overload

from sglang_scheduler import _journal_wait
from sglang_scheduler._connection import Connection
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


class Journal:
    """A worker's latest calls, in order of arrival. `len`, `[]` and `for` each read it afresh."""

    def __init__(self, connection: Connection) -> None:
        self._io = connection

    def read(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> list[Call]:
        """Return the calls as they stand, open ones included."""
        return self._io.call(admin.read_journal(), timeout_s)

    def wait_for(
        self, count: int, state: CallState = "ended", *, timeout_s: float | None = WAIT_TIMEOUT_S
    ) -> list[Call]:
        """Wait until at least `count` calls have "ended", have "arrived" or are "stalled".

        Return all that are in that state, or raise `JournalTimeoutError`.
        """
        try:
            return self._io.run(_journal_wait.wait(count, state), timeout_s)
        except ServerError as error:
            return self._io.run(_journal_wait.last_look(error, count, state), LAST_LOOK_TIMEOUT_S)

    def __len__(self) -> int:
        return len(self.read())

    def __iter__(self) -> Iterator[Call]:
        return iter(self.read())

    def __reversed__(self) -> Iterator[Call]:
        return reversed(self.read())

    @overload
    def __getitem__(self, index: int) -> Call: ...
    @overload
    def __getitem__(self, index: slice) -> list[Call]: ...
    def __getitem__(self, index: int | slice) -> Call | list[Call]:
        return self.read()[index]


class AdminClient:
    """Controls one worker of a `sglang-ref-server --enable-admin`. Threads may share it.

    `address`, `tls` and `metadata` are as for `SchedulerClient`. No call is retried.
    """

    def __init__(
        self, address: str, *, tls: bool | Tls = False, metadata: Mapping[str, str] | None = None
    ) -> None:
        endpoint = Endpoint(address, tls, metadata, max_retries=0, shares_socket=False)
        self._io = Connection(endpoint, Session(None, None))
        self.journal = Journal(self._io)

    def script(self, *rules: Rule, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Replace the rules, and start their counts again. With none, the worker behaves."""
        self._io.call(admin.set_script(rules), timeout_s)

    def release_stalls(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> int:
        """Let the calls that are stalled now go on, and return their number."""
        return self._io.call(admin.release_stalls(), timeout_s)

    def reset(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> None:
        """Abort every call, and empty the script, the journal and the prefix cache."""
        self._io.call(admin.reset(), timeout_s)

    def close(self) -> None:
        """Disconnect. Calls in progress, and any later ones, fail with CANCELLED."""
        self._io.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
