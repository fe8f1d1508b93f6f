"""Ends calls early, and leaves them hanging where the engine that is copied would."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable, Sequence

from ..engine.events import Update
from .calls import OpenCall, OpenCalls
from .engine_client import EngineClient
from .errors import CallError, ErrorKind
from .generation.params import Semantics


class Aborts:
    """Decides which calls an id reaches, and whether their callers hear of it.

    It belongs to the event loop. A muted call has no work in the engine and delays no drain. It
    hangs until its caller leaves, all calls are aborted, or the worker stops.
    """

    def __init__(self, calls: OpenCalls, engine: EngineClient) -> None:
        self._calls, self._engine = calls, engine
        self._all_aborted = asyncio.Event()

    async def abort(self, request_id: str, semantics: Semantics) -> bool:
        calls = self._calls.find(request_id)
        lone = [call for call in calls if call.samples == 1]
        if semantics.aborts_only_lone_samples and not lone:
            return False
        if semantics.loses_calls:
            self._mute(lone)
        if semantics.aborts_by_prefix:
            return self._abort_prefix(request_id)
        for call in calls:
            call.abort_waits()
        return await self._engine.abort(calls) or any(call.waits for call in calls)

    async def abort_each(self, request_ids: Iterable[str], semantics: Semantics) -> None:
        """Abort the calls that have just these ids, of which there may be millions."""
        known = {call.request_id for call in self._calls}.intersection(request_ids)
        await asyncio.gather(*(self.abort(each, semantics) for each in known))

    def abort_calls(self, calls: Sequence[OpenCall]) -> None:
        """Abort just these calls, whoever else has their ids, and do not wait for the effect."""
        for call in calls:
            call.abort_waits()
        if requests := {call.submission.request for call in calls if call.submission}:
            self._engine.abort_all(requests.__contains__)

    def abort_all(self) -> None:
        self._abort_prefix("")
        self._all_aborted.set()
        self._all_aborted = asyncio.Event()

    def watch(
        self, call: OpenCall, updates: AsyncGenerator[Update, None], semantics: Semantics
    ) -> AsyncGenerator[Update, None]:
        """Return the updates that reach the caller."""
        return self._until_muted(call, updates, semantics) if semantics.loses_calls else updates

    async def hang(self) -> CallError:
        """Wait as a muted call does, and return the error that ends it."""
        return await self._hang(self._all_aborted)

    async def _until_muted(
        self, call: OpenCall, updates: AsyncGenerator[Update, None], semantics: Semantics
    ) -> AsyncGenerator[Update, None]:
        # Several samples have ids of their own, so they and a lone one are no rivals.
        rivals = (each for each in self._calls.find(call.request_id) if each is not call)
        self._mute(each for each in rivals if (each.samples == 1) == (call.samples == 1))
        unfinished = call.samples
        try:
            async with contextlib.aclosing(updates):
                async for update in updates:
                    if call.muted_until is not None:
                        break
                    unfinished -= update.finish is not None
                    yield update
            if unfinished and call.muted_until is not None:
                raise await self._hang(call.muted_until)
        except (asyncio.CancelledError, GeneratorExit):
            if unfinished and call.samples == 1 and semantics.aborts_by_prefix:
                self._mute(each for each in self._calls.find(call.request_id) if each.samples == 1)
                self._abort_prefix(call.request_id)
            raise

    def _abort_prefix(self, prefix: str) -> bool:
        """This also reaches the requests that have outlived their callers."""
        calls = [call for call in self._calls if _has_prefix(call.request_id, call.samples, prefix)]
        for call in calls:
            call.abort_waits()
        self._engine.abort_all(lambda request: _has_prefix(request.request_id, request.n, prefix))
        return bool(calls)

    def _mute(self, calls: Iterable[OpenCall]) -> None:
        for call in calls:
            call.muted_until = call.muted_until or self._all_aborted

    async def _hang(self, all_aborted: asyncio.Event) -> CallError:
        await self._engine.unless_stopping(all_aborted.wait)
        return CallError(ErrorKind.ABORTED, "the call hung until all calls were aborted")


def _has_prefix(request_id: str, samples: int, prefix: str) -> bool:
    """Several samples run under the ids "<id>-0", "<id>-1" and so on."""
    if request_id.startswith(prefix):
        return True
    if samples == 1 or not prefix.startswith(request_id):
        return False
    return any(f"{request_id}-{index}".startswith(prefix) for index in range(samples))
