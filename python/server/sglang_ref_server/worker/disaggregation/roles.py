"""Runs a request whole, or as the prefill half or the decode half of a pair."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace

from ...engine.events import Finish, Started, Update
from ...engine.request import Request
from .. import checks
from ..calls import OpenCall
from ..deployment import Deployment
from ..drain import Drain
from ..engine_client import EngineClient
from ..errors import CallError, ErrorKind, invalid, quote
from ..generation.params import Decode, Prefill
from ..generation.pending import PendingRequest
from ..hosts import Hosts, join_address
from ..telemetry.reports import TransferReport
from .budget import Budget, Share
from .fetcher import Fetcher, KvTransport
from .rendezvous import Rendezvous, Room, aborted


@dataclass(frozen=True, slots=True)
class _PeerWait:
    """Lets an abort reach a prefill request that waits for its decode peer."""

    rendezvous: Rendezvous
    room: Room

    def abort(self) -> None:
        self.rendezvous.close(self.room, aborted())


class Disaggregation:
    """Wraps the engine's run of a request in the KV transfer that the request asks for.

    It belongs to the event loop. KV outside the pool never exceeds one pool's worth of tokens.
    """

    def __init__(
        self,
        engine: EngineClient,
        compute: Callable[[OpenCall, PendingRequest], AsyncGenerator[Update, None]],
        deployment: Deployment,
        drain: Drain,
        transport: KvTransport,
    ) -> None:
        """`compute` runs a request whose prompt no peer has computed."""
        self._engine, self._compute = engine, compute
        self._budget = Budget(deployment.capacity.tokens)
        self._peers = Hosts(deployment.config.disaggregation_peers)
        self._fetcher = Fetcher(engine, deployment, transport)
        self.rendezvous = Rendezvous(engine, deployment, drain, self._budget)

    def run(self, call: OpenCall, pending: PendingRequest) -> AsyncGenerator[Update, None]:
        if isinstance(pending.transfer, Prefill):
            return self._prefill(call, pending, pending.transfer)
        if isinstance(pending.transfer, Decode):
            return self._decode(call, pending, pending.transfer)
        return self._compute(call, pending)

    def report(self) -> TransferReport:
        fetcher = self._fetcher
        return TransferReport(
            unclaimed_rooms=self.rendezvous.count(claimed=False),
            claimed_rooms=self.rendezvous.count(claimed=True),
            waiting_fetches=fetcher.waiting,
            running_fetches=fetcher.under_way - fetcher.waiting,
            last_seconds=fetcher.last_seconds,
            last_bytes_per_s=fetcher.last_bytes_per_s,
        )

    async def _prefill(
        self, call: OpenCall, pending: PendingRequest, transfer: Prefill
    ) -> AsyncGenerator[Update, None]:
        """The KV is copied into the room, so the request's pages are free while it waits."""
        rendezvous, awaits_peer = self.rendezvous, transfer.awaits_peer
        room = rendezvous.open(transfer.room_field, transfer.room)
        if awaits_peer:
            call.waits.append(_PeerWait(rendezvous, room))
            pending = pending.map(_one_token)
        withheld: list[Update] = []
        error: CallError | None = aborted()
        try:
            updates = self._compute(call, self._exporting(pending, room))
            async with contextlib.aclosing(updates):
                async for update in updates:
                    if awaits_peer:
                        withheld.append(update)
                    else:
                        yield update
            if not room.settled.is_set():
                rendezvous.close(room, error)
            if awaits_peer:
                await room.closed.wait()
            error = None
        except CallError as failure:
            error = failure
            raise
        finally:
            if error is not None:
                rendezvous.close(room, error)
        if awaits_peer and room.error and room.error.kind is not ErrorKind.ABORTED:
            raise room.error
        for update in withheld:
            is_aborted = update.finish and room.error
            yield replace(update, finish=Finish("abort")) if is_aborted else update

    def _exporting(self, pending: PendingRequest, room: Room) -> PendingRequest:
        async def export(request: Request) -> Request:
            await room.share.take(len(request.prompt))
            if room.error is not None:  # The peer was refused, or left, meanwhile.
                room.share.end()
                raise room.error
            return replace(request, exports_kv=True)

        def fill(started: Started) -> None:
            self.rendezvous.fill(room, started)

        return replace(pending.add_step(export), on_started=fill)

    async def _decode(
        self, call: OpenCall, pending: PendingRequest, transfer: Decode
    ) -> AsyncGenerator[Update, None]:
        peer, share, is_seeded = self._peer(transfer), Share(self._budget), pending.is_seeded
        if not transfer.scores_prompt:
            pending = pending.map(lambda request: replace(request, score_prompt_from=None))

        async def fetch(request: Request) -> Request:
            fetched = await self._fetcher.fetch(peer, transfer.room, share, request)
            return replace(fetched, seed=request.seed) if is_seeded else fetched

        def free_copy(started: Started) -> None:
            if started.request.imported_kv is not None:
                started.request.imported_kv.data = b""
            share.end()

        pending = replace(pending.add_step(fetch), on_started=free_copy)
        try:
            async with contextlib.aclosing(self._engine.run(call, pending)) as updates:
                async for update in updates:
                    yield update
        finally:
            share.end()

    def _peer(self, transfer: Decode) -> str:
        if transfer.host not in self._peers:
            problem = f"{quote(transfer.host)} is not among the --disaggregation-peers"
            raise invalid(transfer.host_field, problem)
        port = checks.integer(transfer.port_field, transfer.port, 1, 65535)
        return join_address(transfer.host, port)


def _one_token(request: Request) -> Request:
    limit = request.token_limit(max_length=len(request.prompt) + 1)
    return replace(request, stopping=replace(request.stopping, max_new_tokens=limit))
