"""The blocking client: the channel, deadlines and cancellation."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import grpc

from sglang_scheduler import _transport
from sglang_scheduler._request import Request, check_text, parse_request
from sglang_scheduler._session import GenerateCall, Plan, Session, TokenizerSource
from sglang_scheduler._stream import BaseStream
from sglang_scheduler._transport import QUERY_TIMEOUT_S, Deadline
from sglang_scheduler._wire import sglang, status
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import SchedulerError
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.types import (
    Completion,
    Delta,
    GenerateOptions,
    GenerateResult,
    Health,
    ModelInfo,
)

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_T = TypeVar("_T")


class Stream(BaseStream):
    """The events of one request, for one reader. Leaving a `with` block aborts the request."""

    def __init__(self, request: Request, call: GenerateCall, replies: Any) -> None:
        super().__init__(request)
        self._replies: Iterator[bytes] = replies
        self._begin(call, replies.cancel)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta | Completion:
        while not self._events:
            if self._outcome is not None:
                self._result()
                raise StopIteration
            self._awaited = object()
            try:
                self._on_message(next(self._replies))
            except StopIteration:
                self._on_end(None)
            except grpc.RpcError as error:
                self._on_end(status.from_status(error.code(), error.details()))
        return self._events.popleft()

    def result(self) -> GenerateResult:
        """Read to the end, and return what `generate` would."""
        for _ in self:
            pass
        return self._result()

    def close(self) -> None:
        """Abort the request, from any thread. Unfinished samples end with the reason "abort"."""
        self._abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _call_later(delay_s: float, function: Callable[[], None]) -> None:
    timer = threading.Timer(delay_s, function)
    timer.daemon = True
    timer.start()


class SchedulerClient:
    """A connection to one worker, which threads may share. It connects on first use.

    `target` is `HOST:PORT` or `grpc://HOST:PORT`. `tokenizer` is a folder, a tokenizer.json, a hub
    name or a `Tokenizer`; by default the server's is fetched once text is needed.
    """

    def __init__(self, target: str, *, tokenizer: TokenizerSource = None) -> None:
        self._session = Session(tokenizer)
        address = _transport.grpc_target(target)
        self._channel = grpc.insecure_channel(address, _transport.CHANNEL_OPTIONS)
        self._closed = False
        self._learning = threading.Lock()
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._streams_lock = threading.Lock()

    def generate(
        self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]
    ) -> GenerateResult:
        """Continue a text or a sequence of token ids, and return every sample whole."""
        with self._start(parse_request(prompt, options, stream=False)) as stream:
            return stream.result()

    def stream(self, prompt: str | Sequence[int], **options: Unpack[GenerateOptions]) -> Stream:
        """Like `generate`, but yield each sample's `Delta`s as they come, then its `Completion`."""
        return self._start(parse_request(prompt, options, stream=True))

    def abort(self, request_id: str, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> bool:
        """End a request, and return whether the server says that it knew it.

        SGLang's own servers also end every request whose id starts with `request_id`.
        """
        rpc = sglang.abort(check_text("request_id", request_id))
        with self._streams_lock:
            streams = [stream for stream in self._streams if stream.request_id == request_id]
        known = self._call(rpc, Deadline(timeout_s))
        for stream in streams:
            stream._end_once_silent(_call_later)
        return known

    def health(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> Health:
        """Ask whether the engine works. A server that is out of reach raises `ServerError`."""
        return self._call(sglang.health(), Deadline(timeout_s))

    def model_info(self, *, timeout_s: float | None = QUERY_TIMEOUT_S) -> ModelInfo:
        """Describe the served model."""
        return self._call(sglang.model_info(), Deadline(timeout_s))

    def tokenizer(self, *, timeout_s: float | None = None) -> Tokenizer:
        """Return the tokenizer that this client uses, loading it if need be."""
        return self._learn(self._session.tokenizer(), Deadline(timeout_s))

    def close(self) -> None:
        """Disconnect. Calls in progress, and any later ones, fail with CANCELLED."""
        self._closed = True
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _start(self, request: Request) -> Stream:
        deadline = Deadline(request.timeout_s)
        if not self._session.is_ready_for(request):
            self._learn(self._session.learn(request), deadline)
        call = self._run(self._session.prepare(request), deadline)
        stream = Stream(request, call, self._send(call.path, call.payload, deadline))
        with self._streams_lock:
            self._streams.add(stream)
        return stream

    def _learn(self, plan: Plan[_T], deadline: Deadline) -> _T:
        if not self._learning.acquire(timeout=deadline.remaining_s() or -1):
            raise deadline.error()
        try:
            return self._run(plan, deadline)
        finally:
            self._learning.release()

    def _run(self, plan: Plan[_T], deadline: Deadline) -> _T:
        try:
            step = next(plan)
            while True:
                try:
                    result = self._call(step, deadline) if isinstance(step, Rpc) else step()
                except SchedulerError as error:
                    step = plan.throw(error)
                else:
                    step = plan.send(result)
        except StopIteration as done:
            value: _T = done.value
            return value

    def _call(self, rpc: Rpc[_T], deadline: Deadline) -> _T:
        call = self._send(rpc.path, rpc.payload, deadline)
        replies, size = [], 0
        try:
            for reply in call:
                rpc.check_size(size := size + len(reply))
                replies.append(reply)
        except grpc.RpcError as error:
            raise status.from_status(error.code(), error.details()) from None
        finally:
            call.cancel()
        return rpc.decode(replies)

    def _send(self, path: str, payload: bytes, deadline: Deadline) -> Any:
        # On the wire a unary call is a stream of one reply, so one kind of call serves for all.
        try:
            method: Any = self._channel.unary_stream(path)
            return method(payload, timeout=deadline.remaining_s())
        except ValueError:
            if self._closed:
                raise _transport.closed_error() from None
            raise
