"""The prefill worker's side: KV waits in a room until its decode peer takes it."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from ...engine.events import Started
from .. import checks, limits
from ..deployment import Deployment
from ..drain import Drain
from ..engine_client import EngineClient
from ..errors import CallError, ErrorKind, invalid, quote
from ..timeouts import is_set_within
from .budget import Budget, Share
from .kv_messages import KvPiece, KvQuery, model_digest, prompt_digest

_PIECE_BYTES = 1 << 20


def aborted() -> CallError:
    return CallError(ErrorKind.ABORTED, "the prefill request was aborted")


@dataclass(slots=True, eq=False)
class Room:
    """The prefill or the decode request creates the room, whichever arrives first."""

    name: str
    share: Share
    is_claimed: bool = False  # The decode half is here.
    request_id: str = ""
    prompt: str = ""
    content: Started | None = None
    error: CallError | None = None
    opened: asyncio.Event = field(default_factory=asyncio.Event)  # The prefill half is here.
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # It has content, or is closed.
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    timer: asyncio.TimerHandle | None = None
    end_drain_delay: Callable[[], None] | None = None  # A drain waits for KV that was promised.


class Rendezvous:
    """The rooms in which the two halves of a request meet. It belongs to the event loop.

    Every room is closed in the end, by a transfer, a failure or a timeout. Closing it gives its KV
    back to the budget, and tells both halves why.
    """

    def __init__(
        self, engine: EngineClient, deployment: Deployment, drain: Drain, budget: Budget
    ) -> None:
        self._engine, self._deployment = engine, deployment
        self._drain, self._budget = drain, budget
        self._timeout_s = deployment.config.disaggregation_timeout
        self._rooms: dict[str, Room] = {}

    def count(self, *, claimed: bool) -> int:
        rooms = (room for room in self._rooms.values() if room.content is not None)
        return sum(room.is_claimed == claimed for room in rooms)

    def open(self, field: str, name: str) -> Room:
        room = self._rooms.get(name)
        if room is not None and room.error is not None and room.is_claimed:
            self._forget(room)
            raise room.error
        if room is None or room.closed.is_set():
            room = self._rooms[name] = Room(name, Share(self._budget))
        elif room.opened.is_set():
            raise invalid(field, f"{quote(name)} is in use")
        room.opened.set()
        return room

    def fill(self, room: Room, content: Started) -> None:
        if room.closed.is_set():
            return
        room.content, room.prompt = content, prompt_digest(content.request)
        room.request_id = content.request.request_id
        room.end_drain_delay = self._drain.delay()
        room.settled.set()
        if not room.is_claimed:
            error = self._late("decode", room)
            room.timer = asyncio.get_running_loop().call_later(
                self._timeout_s, self.close, room, error
            )

    def close(self, room: Room, error: CallError | None) -> None:
        """A failed room stays for a while, so that a late half hears why."""
        if room.closed.is_set():
            return
        has_both_halves = room.opened.is_set() and room.is_claimed
        room.content, room.error = None, error
        room.share.end()
        if room.end_drain_delay is not None:
            room.end_drain_delay()
        for event in (room.opened, room.settled, room.closed):
            event.set()
        if room.timer is not None:
            room.timer.cancel()
        if has_both_halves:
            self._forget(room)
        else:
            asyncio.get_running_loop().call_later(self._timeout_s, self._forget, room)

    def abort_all(self) -> None:
        for room in list(self._rooms.values()):
            self.close(room, aborted())

    def _forget(self, room: Room) -> None:
        if self._rooms.get(room.name) is room:
            del self._rooms[room.name]

    async def fetch(self, query: KvQuery) -> AsyncGenerator[KvPiece, None]:
        """Serve the decode half. Closing the generator early fails the prefill half."""
        room = self._claim(query)
        error: CallError | None = CallError(ErrorKind.UNAVAILABLE, "the decode worker left")
        try:
            content = await self._content_for(room, query)
            load = self._engine.load
            is_stale = content.weights_epoch != load.weights_epoch
            is_stale |= query.model != model_digest(self._deployment, load)
            seed, cached_tokens = content.request.seed, content.cached_tokens
            yield KvPiece(seed=seed, cached_tokens=cached_tokens, is_stale=is_stale)
            for start in range(0, 0 if is_stale else len(content.kv), _PIECE_BYTES):
                yield KvPiece(data=content.kv[start : start + _PIECE_BYTES])
            error = None
        except CallError as failure:
            error = failure
            raise
        finally:
            if room.closed.is_set():  # The prefill half closed it, so now both have heard.
                self._forget(room)
            self.close(room, error)

    def _claim(self, query: KvQuery) -> Room:
        checks.count("room", len(query.room), limits.NAME_CHARS, "characters")
        if query.room:
            room = self._rooms.setdefault(query.room, Room(query.room, Share(self._budget)))
        else:
            ready = (each for each in self._rooms.values() if each.content and not each.is_claimed)
            if not (found := [each for each in ready if each.prompt == query.prompt]):
                raise CallError(ErrorKind.NOT_FOUND, "it holds no KV for this prompt")
            own = (each for each in found if each.request_id == query.request_id)
            room = next(own, found[0])
        if room.is_claimed:
            raise invalid("room", f"{quote(room.name)} is in use")
        room.is_claimed = True
        if room.timer is not None:
            room.timer.cancel()
        return room

    async def _content_for(self, room: Room, query: KvQuery) -> Started:
        if not await is_set_within(self._timeout_s, room.opened):
            raise self._late("prefill", room)
        self._check_model(query)
        await room.settled.wait()  # The peer is there, so its queue may take any time.
        if room.content is None:
            assert room.error is not None
            raise CallError(room.error.kind, room.error.message)
        if query.prompt != room.prompt:
            problem = f"the two requests for room {quote(room.name)} differ in their prompts"
            raise CallError(ErrorKind.WRONG_STATE, problem)
        return room.content

    def _check_model(self, query: KvQuery) -> None:
        if query.model != model_digest(self._deployment, self._engine.load):
            problem = "the prefill and decode workers differ in model, weights, type or device"
            raise CallError(ErrorKind.WRONG_STATE, problem)

    def _late(self, half: str, room: Room) -> CallError:
        problem = f"no {half} request came for room {quote(room.name)} in {self._timeout_s:g} s"
        return CallError(ErrorKind.TIMED_OUT, problem)
