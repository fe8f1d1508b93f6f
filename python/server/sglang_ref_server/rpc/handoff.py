"""Both ends of our `KvHandoff` service, which carries KV from a prefill to a decode worker."""

import contextlib
from collections.abc import AsyncGenerator

import grpc

from sglang_scheduler.proto import handoff as stubs
from sglang_scheduler.proto.handoff import handoff_pb2 as pb

from ..front_end.access import Access
from ..worker.disaggregation.kv_messages import KvPiece, KvQuery
from ..worker.errors import CallError, ErrorKind
from ..worker.worker import Worker
from .access import peer_credentials, peer_headers
from .service import Service, streaming
from .status import CODES

_SERVICE = "sglang_ref_server.handoff.v1.KvHandoff"
# The prefill worker means these for the request. Any other status is trouble with the peer itself.
_PASSED_ON = {
    CODES[kind]: kind
    for kind in (
        ErrorKind.TIMED_OUT,
        ErrorKind.WRONG_STATE,
        ErrorKind.NOT_FOUND,
        ErrorKind.INVALID,
        ErrorKind.EXHAUSTED,
        ErrorKind.ABORTED,
    )
}
_PING_MS = 10_000


def service(worker: Worker) -> Service:
    async def fetch(message: pb.FetchRequest) -> AsyncGenerator[pb.FetchResponse, None]:
        query = KvQuery(
            room=message.room,
            request_id=message.request_id,
            model=message.model,
            prompt=message.prompt,
        )
        async with contextlib.aclosing(worker.disaggregation.rendezvous.fetch(query)) as pieces:
            async for piece in pieces:
                yield pb.FetchResponse(
                    seed=piece.seed,
                    cached_tokens=piece.cached_tokens,
                    is_stale=piece.is_stale,
                    data=piece.data,
                )

    return Service(_SERVICE, {"Fetch": streaming(pb.FetchRequest, fetch)}, stubs)


async def fetch_kv(
    access: Access, timeout_s: float, peer: str, query: KvQuery
) -> AsyncGenerator[KvPiece, None]:
    """With its first two arguments given, this is the worker's `KvTransport`."""
    message = pb.FetchRequest(
        room=query.room, request_id=query.request_id, model=query.model, prompt=query.prompt
    )
    try:
        async with _connect(access, timeout_s, peer) as channel:
            fetch = channel.unary_stream(
                f"/{_SERVICE}/Fetch", pb.FetchRequest.SerializeToString, pb.FetchResponse.FromString
            )
            async for piece in fetch(message, metadata=peer_headers(access)):
                yield KvPiece(
                    seed=piece.seed,
                    cached_tokens=piece.cached_tokens,
                    is_stale=piece.is_stale,
                    data=piece.data,
                )
    except grpc.aio.AioRpcError as error:
        problem = f"cannot get the KV from the prefill worker at {peer}: {error.details()}"
        raise CallError(_PASSED_ON.get(error.code(), ErrorKind.UNAVAILABLE), problem) from None


def _connect(access: Access, timeout_s: float, peer: str) -> grpc.aio.Channel:
    timeout_ms = max(int(timeout_s * 1000), 100)
    options = (
        ("grpc.enable_http_proxy", 0),
        # A shared connection would remember that a restarted peer was down.
        ("grpc.use_local_subchannel_pool", 1),
        # The rest notice a peer that hangs. A slow one may take as long as it needs.
        ("grpc.min_reconnect_backoff_ms", timeout_ms),
        ("grpc.keepalive_time_ms", _PING_MS),
        ("grpc.http2.ping_timeout_ms", max(timeout_ms, _PING_MS)),
        ("grpc.http2.max_pings_without_data", 0),
    )
    if (credentials := peer_credentials(access)) is None:
        return grpc.aio.insecure_channel(f"dns:///{peer}", options)
    return grpc.aio.secure_channel(f"dns:///{peer}", credentials, options)
