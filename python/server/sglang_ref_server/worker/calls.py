"""The one registry of open calls, by request id."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from ..engine.events import Started
from ..engine.request import Request
from .backlog import Backlog
from .context import CallContext
from .errors import invalid, quote
from .telemetry.request_log import RequestLog


@dataclass(slots=True)
class Submission:
    """A request from its admission to its last event. Only `EngineClient` changes it."""

    request: Request
    log: RequestLog
    backlog: Backlog
    unfinished: int
    on_started: Callable[[Started], None] | None
    # The engine does not know of the request while this task runs.
    preparing: asyncio.Task[None] | None = None


class Wait(Protocol):
    """Something that keeps a call open outside the engine: its rule, or its decode peer."""

    def abort(self) -> None: ...


@dataclass(slots=True, eq=False)
class OpenCall:
    """A Generate or Embed call that an abort can still reach."""

    request_id: str
    context: CallContext
    samples: int
    submission: Submission | None = None
    takes_streaks: bool = False  # Its updates may be `Streak`s.
    waits: list[Wait] = field(default_factory=list)
    muted_until: asyncio.Event | None = None  # With this, the caller gets no more replies.

    def abort_waits(self) -> None:
        for wait in self.waits:
            wait.abort()


class OpenCalls:
    """Finds the calls that an abort is meant for, and keeps their ids unique where that is asked.

    Only the event loop changes it. A call without a wait is listed until its submission ends, so
    its id is free again even if its caller has yet to read the last replies. A call with a wait is
    listed until it has yielded its last reply.
    """

    def __init__(self) -> None:
        self._by_id: dict[str, tuple[OpenCall, ...]] = {}

    def __iter__(self) -> Iterator[OpenCall]:
        """Iterate over a copy, so that calls may end meanwhile and any thread may count them."""
        return itertools.chain.from_iterable(list(self._by_id.values()))

    def find(self, request_id: str) -> tuple[OpenCall, ...]:
        """Return the calls that have this id, the oldest first."""
        return self._by_id.get(request_id, ())

    @contextlib.contextmanager
    def open(
        self, id_field: str, request: Request, context: CallContext, *, is_unique: bool
    ) -> Iterator[OpenCall]:
        request_id = request.request_id
        if (others := self.find(request_id)) and is_unique:
            raise invalid(id_field, f"{quote(request_id)} is already running")
        call = OpenCall(request_id, context, request.n)
        self._by_id[request_id] = (*others, call)
        try:
            yield call
        finally:
            self._remove(call)

    def end_submission(self, call: OpenCall) -> None:
        call.submission = None
        if not call.waits:
            self._remove(call)

    def _remove(self, call: OpenCall) -> None:
        if others := tuple(each for each in self.find(call.request_id) if each is not call):
            self._by_id[call.request_id] = others
        else:
            self._by_id.pop(call.request_id, None)
