"""The prefill worker's side: KV waits in a room until its decode peer takes it."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

from grpc import StatusCode

from sglang_scheduler.proto import handoff as stubs
from sglang_scheduler.proto.handoff import handoff_pb2 as pb

from ...engine.events import Started
from ...engine.load import Load
from ...engine.request import Request
from ...rpc.service import Service, streaming
from .. import checks, limits
from ..deployment import Deployment
from ..engine_client import Worker, wait_for
from ..errors import CallError, invalid, quote
from .budget import Budget, Share

SERVICE = "sglang_ref_server.handoff.v1.KvHandoff"
_PIECE_BYTES = 1 << 20


def model_digest(deployment: Deployment, load: Load) -> str:
    return f"{deployment.kv_layout}:{load.weights_digest}"


def prompt_digest(request: Request) -> str:
    """Without the images' vectors, which differ by rounding from one machine to the next."""
    key = request.conditioning.page_key(0, request.prompt)
    places = tuple(("", start) for _, start in key.inserts)
    return hashlib.sha256(key._replace(inserts=places).digest(b"")).hexdigest()


def aborted() -> CallError:
    return CallError(StatusCode.ABORTED, "the prefill request was aborted")


@dataclass(slots=True, eq=False)
class Room:
    """Whichever half comes first makes it."""

    name: str
    share: Share
    is_claimed: bool = False
    request_id: str = ""
    prompt: str = ""
    content: Started | None = None
    error: CallError | None = None
    opened: asyncio.Event = field(default_factory=asyncio.Event)  # The prefill half is here.
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # It has content, or is closed.
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    timer: asyncio.TimerHandle | None = None
    let_go: Callable[[], None] | None = None  # Of a drain, which waits for promised KV.


class Rooms:
    def __init__(self, worker: Worker, deployment: Deployment, budget: Budget) -> None:
        self._worker, self._deployment, self._budget = worker, deployment, budget
        self._timeout_s = deployment.config.disaggregation_timeout
        self._rooms: dict[str, Room] = {}

    def service(self) -> Service:
        return Service(SERVICE, {"Fetch": streaming(pb.FetchRequest, self._fetch)}, stubs)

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
        room.let_go = self._worker.hold()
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
        if room.let_go is not None:
            room.let_go()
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

    async def _fetch(self, message: pb.FetchRequest) -> AsyncGenerator[pb.FetchResponse, None]:
        room = self._claim(message)
        error: CallError | None = CallError(StatusCode.UNAVAILABLE, "the decode worker left")
        try:
            content = await self._content_for(room, message)
            load = self._worker.engine.load
            is_stale = content.weights_epoch != load.weights_epoch
            is_stale |= message.model != model_digest(self._deployment, load)
            seed, cached_tokens = content.request.seed, content.cached_tokens
            yield pb.FetchResponse(seed=seed, cached_tokens=cached_tokens, is_stale=is_stale)
            for start in range(0, 0 if is_stale else len(content.kv), _PIECE_BYTES):
                yield pb.FetchResponse(data=content.kv[start : start + _PIECE_BYTES])
            error = None
        except CallError as failure:
            error = failure
            raise
        finally:
            if room.closed.is_set():  # By the prefill half, so now both have heard.
                self._forget(room)
            self.close(room, error)

    def _claim(self, message: pb.FetchRequest) -> Room:
        checks.count("room", len(message.room), limits.NAME_CHARS, "characters")
        if message.room:
            room = self._rooms.setdefault(message.room, Room(message.room, Share(self._budget)))
        else:
            ready = (each for each in self._rooms.values() if each.content and not each.is_claimed)
            if not (found := [each for each in ready if each.prompt == message.prompt]):
                raise CallError(StatusCode.NOT_FOUND, "it holds no KV for this prompt")
            own = (each for each in found if each.request_id == message.request_id)
            room = next(own, found[0])
        if room.is_claimed:
            raise invalid("room", f"{quote(room.name)} is in use")
        room.is_claimed = True
        if room.timer is not None:
            room.timer.cancel()
        return room

    async def _content_for(self, room: Room, message: pb.FetchRequest) -> Started:
        if not await wait_for(room.opened, self._timeout_s):
            raise self._late("prefill", room)
        self._check_model(message)
        await room.settled.wait()  # However long the queue is: the peer is there.
        if room.content is None:
            assert room.error is not None
            raise CallError(room.error.code, room.error.message)
        if message.prompt != room.prompt:
            problem = f"the two requests for room {quote(room.name)} differ in their prompts"
            raise CallError(StatusCode.FAILED_PRECONDITION, problem)
        return room.content

    def _check_model(self, message: pb.FetchRequest) -> None:
        if message.model != model_digest(self._deployment, self._worker.engine.load):
            problem = "the prefill and decode workers differ in model, weights, type or device"
            raise CallError(StatusCode.FAILED_PRECONDITION, problem)

    def _late(self, half: str, room: Room) -> CallError:
        problem = f"no {half} request came for room {quote(room.name)} in {self._timeout_s:g} s"
        return CallError(StatusCode.DEADLINE_EXCEEDED, problem)
