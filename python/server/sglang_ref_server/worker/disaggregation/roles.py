"""Runs a request as the prefill half or the decode half of a pair."""

import contextlib
from collections.abc import AsyncGenerator
from dataclasses import replace

from grpc import StatusCode

from ...engine.events import Finish, Started, Update
from ...engine.request import Request
from ...rpc.access import Access
from ...rpc.listener import join_address
from .. import checks
from ..deployment import Deployment
from ..engine_client import Worker
from ..errors import CallError, invalid, quote
from ..generation.pending import PendingRequest
from ..hosts import Peers
from .budget import Budget, Share
from .fetcher import Fetcher
from .rendezvous import Room, Rooms, aborted


class Handoff:
    def __init__(
        self, worker: Worker, deployment: Deployment, access: Access, port: int | None
    ) -> None:
        self.port = port  # A prefill worker's bootstrap port.
        self._worker = worker
        self._budget = Budget(deployment.capacity.tokens)
        self._peers = Peers(deployment.config.disaggregation_peers)
        self.rooms, self.fetcher = (
            Rooms(worker, deployment, self._budget),
            Fetcher(worker.engine, deployment, access),
        )
        self._awaiting_peer: dict[str, Room] = {}  # By request id.

    def peer(self, host_field: str, host: str, port_field: str, port: float) -> str:
        if host not in self._peers:
            raise invalid(host_field, f"{quote(host)} is not among the --disaggregation-peers")
        return join_address(host, checks.integer(port_field, port, 1, 65535))

    async def prefill(
        self, field: str, order: PendingRequest, name: str, *, awaits_peer: bool
    ) -> AsyncGenerator[Update, None]:
        """If it `awaits_peer`, it reports nothing until the KV is taken. Its pages are free."""
        if (request_id := order.request.request_id) in self._awaiting_peer:
            raise invalid("request_id", f"{quote(request_id)} is already running")
        room = self.rooms.open(field, name)

        async def export(request: Request) -> Request:
            await room.share.take(len(request.prompt))
            if room.error is not None:  # The peer was refused, or left, meanwhile.
                room.share.end()
                raise room.error
            return replace(request, exports_kv=True)

        order = replace(order.then(export), on_started=lambda kv: self.rooms.fill(room, kv))
        held: list[Update] = []
        error: CallError | None = aborted()
        try:
            async with contextlib.aclosing(self._worker.run(order)) as updates:
                async for update in updates:
                    if awaits_peer:
                        held.append(update)
                    else:
                        yield update
            if not room.settled.is_set():
                self.rooms.close(room, error)
            if awaits_peer:
                self._awaiting_peer[request_id] = room
                await room.closed.wait()
            error = None
        except CallError as failure:
            error = failure
            raise
        finally:
            if self._awaiting_peer.get(request_id) is room:
                del self._awaiting_peer[request_id]
            if error is not None:
                self.rooms.close(room, error)
        if awaits_peer and room.error and room.error.code is not StatusCode.ABORTED:
            raise room.error
        for update in held:
            is_aborted = update.finish and room.error
            yield replace(update, finish=Finish("abort")) if is_aborted else update

    async def decode(
        self, order: PendingRequest, peer: str, room: str
    ) -> AsyncGenerator[Update, None]:
        share, is_seeded = Share(self._budget), order.is_seeded

        async def fetch(request: Request) -> Request:
            fetched = await self.fetcher.fetch(peer, room, share, request)
            return replace(fetched, seed=request.seed) if is_seeded else fetched

        def let_go(started: Started) -> None:
            if started.request.imported_kv is not None:
                started.request.imported_kv.data = b""
            share.end()

        order = replace(order.then(fetch), on_started=let_go)
        try:
            async with contextlib.aclosing(self._worker.run(order)) as updates:
                async for update in updates:
                    yield update
        finally:
            share.end()

    def abort(self, request_id: str) -> bool:
        """For a request that has left the engine, and only waits for its peer."""
        if room := self._awaiting_peer.get(request_id):
            self.rooms.close(room, aborted())
        return room is not None
