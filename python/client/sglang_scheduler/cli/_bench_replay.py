"""`bench --replay`: sends a recording's requests to a worker at the times they first came."""

import asyncio
import contextlib
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from sglang_scheduler import SchedulerError, ServerError
from sglang_scheduler._recording import file, ids, schemas
from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.counting import TokenCount
from sglang_scheduler._recording.protocol import protocol_of
from sglang_scheduler._recording.traffic import Arrival, traffic_in
from sglang_scheduler._transport import QUERY_TIMEOUT_S
from sglang_scheduler._wire import dialects
from sglang_scheduler._wire.registry import codec_for
from sglang_scheduler.cli._load import Job, Measured, Timing, measure
from sglang_scheduler.cli._server_options import ServerOptions, reach
from sglang_scheduler.cli._terminal import ABORTED, note


async def replay_traffic(server: ServerOptions, path: Path) -> Measured:
    calls, endpoint = file.read(path), server.endpoint()
    if endpoint.http is not None:
        raise ValueError("--replay sends gRPC calls, so --target must be HOST:PORT")
    async with server.connect_async() as client:
        await reach(client)
        dialect = dialects.named(await client.protocol())
    traffic = traffic_in(calls, dialect.name)
    arrivals = traffic.arrivals
    left_out = ", ".join(f"{count} {reason}" for reason, count in traffic.left_out.items())
    if not arrivals:
        raise ValueError(f"{path} has no request to send. Its calls: {left_out or 'none'}")
    if other := {schemas.split(each.method)[0] for each in arrivals} - {dialect.service}:
        raise ValueError(f"{path} has calls of {min(other)}, but the worker speaks {dialect.name}")
    if revision := _other_layout(calls, arrivals[0].method, dialect.name):
        raise ValueError(f"{path} has calls of {revision}, but the worker speaks {dialect.name}")
    note(f"Sending {len(arrivals)} requests over {arrivals[-1].due_s:.1f} s.")
    if left_out:
        note(f"Calls left out: {left_out}.")
    async with endpoint.open(grpc.aio) as channel:
        with contextlib.suppress(asyncio.TimeoutError):  # The first call then says what is wrong.
            await asyncio.wait_for(channel.channel_ready(), QUERY_TIMEOUT_S)
        sender = _Sender(channel, endpoint.metadata, dialect)
        jobs = (Job(partial(sender.send, each), each.due_s) for each in arrivals)
        measured = await measure(jobs, len(arrivals), None)
    if measured.untimed:
        note(f"Cancelled or aborted as in the recording, and so not timed: {measured.untimed}.")
    return measured


def _other_layout(calls: list[Call], method: str, protocol: str) -> str | None:
    """Return the revision that a recording shows, if the worker numbers its fields otherwise."""
    with contextlib.suppress(ValueError):
        protocol_of(calls, protocol)
        return None
    recorded = protocol_of(calls)
    is_alike = schemas.message_types(method, recorded) == schemas.message_types(method, protocol)
    return None if is_alike else recorded


class _Sender:
    def __init__(self, channel: Any, metadata: Any, dialect: dialects.Dialect) -> None:
        self._channel, self._metadata, self._dialect = channel, metadata, dialect

    async def send(self, arrival: Arrival) -> Timing | None:
        """Return None if the request was ended as its first caller ended it."""
        # With ids of its own, neither the request nor its Abort can touch another caller's.
        request = ids.renamed_request(arrival.method, arrival.request, lambda _: uuid.uuid4().hex)
        is_aborted = asyncio.Event()
        aborting = asyncio.create_task(self._abort_when_due(arrival, request, is_aborted))
        try:
            return await asyncio.wait_for(self._time(arrival, request), arrival.cancel_after_s)
        except asyncio.TimeoutError:
            await aborting  # Some engines go on with a cancelled request until it is aborted.
            return None
        except SchedulerError:
            if is_aborted.is_set():
                return None
            raise
        finally:
            aborting.cancel()

    async def _time(self, arrival: Arrival, request: bytes) -> Timing:
        count, arrivals = TokenCount(arrival.method, self._dialect.name), []
        start = time.perf_counter()
        call = self._channel.unary_stream(arrival.method)(
            request, metadata=self._metadata, timeout=arrival.timeout_s
        )
        try:
            async for reply in call:
                elapsed_s = time.perf_counter() - start
                if new := count.read(reply):
                    arrivals.append((elapsed_s, new))
        except grpc.aio.AioRpcError as error:
            raise ServerError(error.code(), error.details() or "") from None
        finally:
            call.cancel()
        if count.was_aborted:
            raise SchedulerError(ABORTED)
        # An embedding or a score has no tokens, so its one arrival is its end.
        return Timing(arrivals or [(time.perf_counter() - start, 0)], count.usage())

    async def _abort_when_due(self, arrival: Arrival, request: bytes, sent: asyncio.Event) -> None:
        if arrival.abort_after_s is None:
            return
        await asyncio.sleep(arrival.abort_after_s)
        sent.set()
        for request_id in ids.request_ids(arrival.method, request):
            rpc = codec_for(self._dialect).abort(request_id)
            with contextlib.suppress(grpc.RpcError):
                await self._channel.unary_unary(rpc.path)(
                    rpc.payload, metadata=self._metadata, timeout=QUERY_TIMEOUT_S
                )
