"""The decode worker's side: takes a prompt's KV from the prefill worker."""

import time
from dataclasses import replace

import grpc
from grpc import StatusCode

from sglang_scheduler.proto.handoff import handoff_pb2 as pb

from ...engine.loop import Engine
from ...engine.request import PromptKv, Request
from ...rpc.access import Access
from ..deployment import Deployment
from ..errors import CallError
from .budget import Share
from .rendezvous import SERVICE, model_digest, prompt_digest

_PASSED_ON = (
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.NOT_FOUND,
    StatusCode.INVALID_ARGUMENT,
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.ABORTED,
)
_PING_MS = 10_000


class Fetcher:
    def __init__(self, engine: Engine, deployment: Deployment, access: Access) -> None:
        self._engine, self._deployment, self._access = engine, deployment, access
        self.under_way = self.waiting = 0  # Transfers, and those of them that wait for memory.
        self.last_seconds = self.last_bytes_per_s = 0.0
        timeout_ms = max(int(deployment.config.disaggregation_timeout * 1000), 100)
        self._options = (
            ("grpc.enable_http_proxy", 0),
            # A connection of its own: a shared one would remember that a restarted peer was down.
            ("grpc.use_local_subchannel_pool", 1),
            # These three notice a peer that hangs. A slow one may take as long as it needs.
            ("grpc.min_reconnect_backoff_ms", timeout_ms),
            ("grpc.keepalive_time_ms", _PING_MS),
            ("grpc.http2.ping_timeout_ms", max(timeout_ms, _PING_MS)),
            ("grpc.http2.max_pings_without_data", 0),
        )

    async def fetch(self, peer: str, room: str, share: Share, request: Request) -> Request:
        """Gives the request the KV, and the seed that the peer drew with."""
        self.under_way += 1
        try:
            async with self._connect(f"dns:///{peer}") as channel:
                return await self._receive(channel, room, share, request)
        except grpc.aio.AioRpcError as error:
            code = error.code() if error.code() in _PASSED_ON else StatusCode.UNAVAILABLE
            problem = f"cannot get the KV from the prefill worker at {peer}: {error.details()}"
            raise CallError(code, problem) from None
        finally:
            self.under_way -= 1

    def _connect(self, target: str) -> grpc.aio.Channel:
        if self._access.peer_credentials is None:
            return grpc.aio.insecure_channel(target, self._options)
        return grpc.aio.secure_channel(target, self._access.peer_credentials, self._options)

    async def _receive(
        self, channel: grpc.aio.Channel, room: str, share: Share, request: Request
    ) -> Request:
        deployment, first, data = self._deployment, None, bytearray()
        load = self._engine.load
        size = (len(request.prompt) - 1) * deployment.capacity.token_bytes
        wanted = pb.FetchRequest(
            room=room,
            request_id=request.request_id,
            model=model_digest(deployment, load),
            prompt=prompt_digest(request),
        )
        fetch = channel.unary_stream(
            f"/{SERVICE}/Fetch", pb.FetchRequest.SerializeToString, pb.FetchResponse.FromString
        )
        async for piece in fetch(wanted, metadata=self._access.headers):
            if first is None:
                # Only now, or KV that is not ready could keep out KV that is.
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
            raise CallError(StatusCode.DATA_LOSS, problem)
        self.last_seconds = time.perf_counter() - began
        self.last_bytes_per_s = size / self.last_seconds
        imported = PromptKv(data, first.cached_tokens, load.weights_epoch)
        return replace(request, seed=first.seed, imported_kv=imported)
