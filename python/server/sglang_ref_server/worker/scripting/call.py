"""One call that follows its rule."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from dataclasses import replace

from ...engine.events import Finish, Update
from ...engine.request import Request
from ..engine_client import EngineClient
from ..errors import CallError, ErrorKind, ScriptedError, ScriptedStatus
from ..generation.pending import PendingRequest, Run
from ..timeouts import Timer
from .places import Places
from .rechunk import Chunker, Interleaver, split
from .rules import ActiveRule

# A client discards what its caller has not read when a connection breaks.
_READING_TIME_S = 0.1


class Cut(Exception):
    """The stream is to end here, with OK."""


class _Aborted(Exception):
    pass


class ScriptedCall:
    """Applies a rule's delays, outputs, chunks and faults to one request's updates.

    It belongs to the event loop, and works behind the engine, which may run ahead of a stall. After
    an abort, every sample that the caller has not seen end gets an update that ends it.
    """

    def __init__(
        self,
        active: ActiveRule,
        engine: EngineClient,
        on_stall: Callable[[bool], None],
        drop_connection: Callable[[], None],
    ) -> None:
        self.rule, self._output = active.rule, active.output
        self._places = Places(engine)
        self.is_stalled = self._is_aborted = False
        self.is_ending = False  # A fault ends the call, whatever else happens to it from now on.
        self._on_stall, self._drop_connection = on_stall, drop_connection
        self._woken = asyncio.Event()
        self._sent = 0
        self._open: dict[int, Update] = {}  # Each open sample has the update that would abort it.
        self._faults = self._schedule()

    @property
    def may_stall(self) -> bool:
        return self.is_stalled or any(action == self._stall for _, action in self._faults)

    @property
    def has_places(self) -> bool:
        return self._places.are_kept

    def abort(self) -> None:
        self._is_aborted = True
        self._woken.set()

    def release(self) -> None:
        self._woken.set()

    async def updates(self, pending: PendingRequest, run: Run) -> AsyncGenerator[Update, None]:
        request, rule = pending.request, self.rule
        self._open = {i: Update(request, i, Finish("abort")) for i in range(request.n)}
        try:
            if rule.delay_s:
                await self._pause(rule.delay_s)
            if rule.stall_after_tokens == 0:
                await self._places.take(request.n)
            while self._faults and self._faults[0][0] == 0:
                await self._faults.pop(0)[1]()
            if rule.stall_after_tokens:
                self._places.keep(request.n)
            pending = self._output.dictate(pending.map(self._with_rule))
            async with contextlib.aclosing(run(pending)) as updates:
                rewrite, rechunk = self._output.rewriter(), self._rechunker(request)
                async for update in updates:
                    for piece in rechunk(rewrite(update)):
                        async for part in self._around_faults(piece):
                            yield part
                            if rule.chunk_delay_s and self._open and (part.tokens or part.finish):
                                await self._pause(rule.chunk_delay_s)
        except _Aborted:
            await self._places.give_up()
            for update in self._open.values():
                yield update
        finally:
            self._places.abandon()

    def _with_rule(self, request: Request) -> Request:
        if self.rule.chunks and request.stream_interval:
            request = replace(request, stream_interval=1)
        return replace(request, claim=self._places.claim)

    def _rechunker(self, request: Request) -> Callable[[Update], Iterator[Update]]:
        rule = self.rule
        chunkers: defaultdict[int, Chunker] = defaultdict(lambda: Chunker(rule.chunks))
        interleaver = Interleaver(rule.interleave, request.n)
        has_chunks = bool(rule.chunks and request.stream_interval)

        def rechunk(update: Update) -> Iterator[Update]:
            for piece in chunkers[update.index].feed(update) if has_chunks else (update,):
                yield from interleaver.feed(piece)

        return rechunk

    async def _around_faults(self, update: Update) -> AsyncGenerator[Update, None]:
        if update.finish and update.request.generates and not update.request.stream_interval:
            self._open[update.index] = self._as_aborted(update)
            if self._is_aborted and update.finish.reason == "abort":  # The other samples follow.
                yield self._counted(self._open[update.index])
                return
        if self._is_aborted:
            raise _Aborted
        is_last, is_spent = update.finish is not None and len(self._open) == 1, False
        while self._faults and (is_last or self._sent + len(update.tokens) >= self._faults[0][0]):
            tokens, action = self._faults.pop(0)
            if update.request.stream_interval and update.tokens and tokens > self._sent:
                head, update = split(update, tokens - self._sent)
                is_spent = not (update.tokens or update.finish)
                yield self._counted(head)
            await action()
        if not is_spent:
            yield self._counted(update)

    def _as_aborted(self, whole: Update) -> Update:
        """An unstreamed sample that is aborted keeps its tokens, as far as the next fault."""
        count = max(self._faults[0][0] - self._sent, 0) if self._faults else len(whole.tokens)
        if count >= len(whole.tokens):
            return replace(whole, finish=Finish("abort"))
        versions = tuple(each for each in whole.versions if each.start < count)
        head = replace(whole, tokens=whole.tokens[:count], vectors=())  # They cover every token.
        return replace(head, finish=Finish("abort"), versions=versions)

    def _counted(self, update: Update) -> Update:
        self._sent += len(update.tokens)
        if update.finish is None:
            self._open[update.index] = replace(
                split(update, len(update.tokens))[1], finish=Finish("abort")
            )
        else:
            del self._open[update.index]
        return update

    def _schedule(self) -> list[tuple[int, Callable[[], Awaitable[None]]]]:
        """List the rule's faults, each with the number of tokens after which it is due."""
        rule = self.rule
        fails = rule.status is not None or rule.error is not None
        faults = (
            (rule.stall_after_tokens, self._stall),
            (rule.fail_after_tokens if fails else None, self._fail),
            (rule.cut_after_tokens, self._cut),
            (rule.drop_after_tokens, self._drop),
        )
        return sorted(((k, act) for k, act in faults if k is not None), key=lambda due: due[0])

    async def _pause(self, seconds: float | None) -> None:
        if not self._is_aborted:
            self._woken.clear()
            timer = None if seconds is None else Timer(seconds, self._woken.set)
            try:
                await self._woken.wait()
            finally:
                if timer is not None:
                    timer.cancel()
        if self._is_aborted:
            raise _Aborted

    async def _stall(self) -> None:
        self.is_stalled = True
        self._on_stall(True)
        try:
            await self._pause(None)
        finally:
            self.is_stalled = False
            self._on_stall(False)
        if self.rule.stall_after_tokens:
            await self._places.give_up()
        else:
            self._places.pass_on()

    async def _fail(self) -> None:
        rule, self.is_ending = self.rule, True
        message = "a scripted fault" if rule.message is None else rule.message
        if rule.error is not None:
            raise ScriptedError(rule.error, message)
        raise ScriptedStatus(str(rule.status), message)

    async def _cut(self) -> None:
        self.is_ending = True
        raise Cut

    async def _drop(self) -> None:
        self.is_ending = True
        await asyncio.sleep(_READING_TIME_S if self._sent else 0)
        self._drop_connection()
        raise CallError(ErrorKind.UNAVAILABLE, "the connection was dropped")
