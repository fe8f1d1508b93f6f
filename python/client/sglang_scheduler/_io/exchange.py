"""A call that the caller has work to do during. It blocks, so asyncio gives it a thread."""

import queue
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import grpc

from sglang_scheduler import _transport
from sglang_scheduler._wire import status
from sglang_scheduler._wire.rpc import Exchange

_T = TypeVar("_T")
_MESSAGES_AHEAD = 2  # Two are enough to make one while another travels.


class OpenExchange(Generic[_T]):
    """Carries out one `Exchange`, making its messages only a little ahead of the socket.

    The caller's code runs in the thread that calls `finish`, and never in one of gRPC's. So it
    keeps torch's per-thread state, and gRPC cannot swallow its exceptions.
    """

    def __init__(
        self, exchange: Exchange[_T], channel: Any, metadata: object, timeout_s: float | None
    ) -> None:
        self._exchange = exchange
        self._ready: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._room = room = threading.Semaphore(_MESSAGES_AHEAD)
        path, settings = exchange.rpc.path, dict[str, Any](timeout=timeout_s, metadata=metadata)
        if isinstance(channel, grpc.Channel):
            method: Any = channel.stream_unary(path)
            self._call: Any = method.future(self._messages(), **settings)
        else:  # HTTP has one message to a call, and refuses the gRPC calls that have more.
            self._call = channel.unary_stream(path)(exchange.rpc.payload, **settings)
        self._call.add_done_callback(lambda _: room.release())

    def finish(self) -> _T:
        try:
            self._send()
            self._work()
            return self._outcome()
        finally:
            self.cancel()

    def cancel(self) -> None:
        """End the call. Any thread may do so."""
        self._call.cancel()
        self._room.release()
        self._ready.put(None)

    def _messages(self) -> Iterator[bytes]:
        while (message := self._ready.get()) is not None:
            self._room.release()
            yield message

    def _send(self) -> None:
        self._ready.put(self._exchange.rpc.payload)
        for message in self._exchange.more:
            self._room.acquire()
            if self._call.done():
                break
            self._ready.put(message)
        self._ready.put(None)

    def _work(self) -> None:
        for job in self._exchange.meanwhile:
            if self._has_failed():
                return
            try:
                job()
            except Exception:
                if self._has_failed():  # The job waited in vain, and the server has said why.
                    self._outcome()
                raise

    def _has_failed(self) -> bool:
        return bool(self._call.done() and self._call.code() is not grpc.StatusCode.OK)

    def _outcome(self) -> _T:
        try:
            reply = self._call.result()
        except grpc.FutureCancelledError:
            failure = _transport.closed_error()
        except grpc.RpcError as error:
            failure = status.from_status(error.code(), error.details())
        else:
            return self._exchange.rpc.decode([reply])
        return self._exchange.rpc.on_error(failure)
