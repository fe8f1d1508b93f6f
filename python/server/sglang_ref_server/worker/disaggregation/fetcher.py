"""The decode worker's side: it takes a prompt's KV from the prefill worker."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import replace

from ...engine.request import PromptKv, Request
from ..deployment import Deployment
from ..engine_client import EngineClient
from ..errors import CallError, ErrorKind, backend_errors
from .budget import Share
from .kv_messages import KvPiece, KvQuery, model_digest, prompt_digest

# A transport carries a query to the `Rendezvous` at an address, and raises CallError if it fails.
KvTransport = Callable[[str, KvQuery], AsyncGenerator[KvPiece, None]]


class Fetcher:
    """Runs transfers and keeps their figures. It belongs to the event loop."""

    def __init__(
        self, engine: EngineClient, deployment: Deployment, transport: KvTransport
    ) -> None:
        self._engine, self._deployment, self._transport = engine, deployment, transport
        self.under_way = 0
        self.waiting = 0  # These are under way too, but wait for their share of the budget.
        self.last_seconds = self.last_bytes_per_s = 0.0

    async def fetch(self, peer: str, room: str, share: Share, request: Request) -> Request:
        """Give the request the KV, and the seed that the peer drew with."""
        load = self._engine.load
        query = KvQuery(
            room=room,
            request_id=request.request_id,
            model=model_digest(self._deployment, load),
            prompt=prompt_digest(request),
        )
        self.under_way += 1
        try:
            async with contextlib.aclosing(self._transport(peer, query)) as pieces:
                with backend_errors("KV"):
                    return await self._receive(pieces, share, request, load.weights_epoch)
        finally:
            self.under_way -= 1

    async def _receive(
        self, pieces: AsyncIterator[KvPiece], share: Share, request: Request, weights_epoch: int
    ) -> Request:
        first, data = None, bytearray()
        size = (len(request.prompt) - 1) * self._deployment.capacity.token_bytes
        async for piece in pieces:
            if first is None:
                # Taking the share earlier would let KV that is not ready keep out KV that is.
                self.waiting += 1
                try:
                    await share.take(len(request.prompt))
                finally:
                    self.waiting -= 1
                first, began = piece, time.perf_counter()
            data += piece.data
            if len(data) > size:
                break
        if first is not None and first.is_stale:
            return replace(request, seed=first.seed)
        if first is None or len(data) != size:
            problem = f"the prefill worker sent {len(data)} bytes of KV instead of {size}"
            raise CallError(ErrorKind.DATA_LOSS, problem)
        self.last_seconds = time.perf_counter() - began
        self.last_bytes_per_s = size / self.last_seconds
        imported = PromptKv(data, first.cached_tokens, weights_epoch)
        return replace(request, seed=first.seed, imported_kv=imported)
