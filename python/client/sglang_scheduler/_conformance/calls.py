"""Raw calls, whose messages are kept as they came. Nothing here knows a protocol."""

import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from sglang_scheduler._conformance.http_stream import HttpStream
from sglang_scheduler._conformance.verdicts import Skipped, expect, fail
from sglang_scheduler._transport import Endpoint

# These limits are far above what any check asks for. They end a broken server's endless stream.
MAX_REPLIES, MAX_BYTES = 100_000, 256 << 20

_UNANSWERED = (
    StatusCode.UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED,
    StatusCode.UNAUTHENTICATED,
    StatusCode.PERMISSION_DENIED,
)

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True, kw_only=True)
class _Reading:
    """What the messages of an answer mean for the call as a whole."""

    error_in: Callable[[Any], str | None] = lambda message: None
    """Gives the text of an error that a message carries in place of a status."""
    blames_request: Callable[[Any], bool] = lambda message: False
    """Whether such an error has a code that stands for INVALID_ARGUMENT."""
    is_preamble: Callable[[Any], bool] = lambda message: False
    """Whether a message comes before the engine has the request, and so promises nothing."""


@dataclass(frozen=True, slots=True)
class Rpc(_Reading, Generic[_T]):
    """A gRPC call to make, and how to read its answer."""

    service: str
    method: str
    request: Message
    reply_type: type[Message]
    translate: Callable[[list[Any]], _T]
    """Turns all the messages of a call that succeeded into the checker's own values."""

    def parse(self, data: bytes) -> Any:
        return self.reply_type.FromString(data)


@dataclass(frozen=True, slots=True)
class HttpRpc(_Reading, Generic[_T]):
    """The same over HTTP. A message is the answer's body, or one event of its stream."""

    method: str
    """The route's path."""
    body: Mapping[str, Any] | None
    """This is posted as JSON. None makes the call a GET."""
    translate: Callable[[list[Any]], _T]
    parse: Callable[[bytes], Any] = json.loads


class Call(Generic[_T]):
    """A call that has begun. It belongs to the thread that runs the checks.

    It keeps the messages read so far, and `code` is None until the last has been read. Only the
    adapter's functions in the `Rpc` look inside a message.
    """

    def __init__(self, rpc: Rpc[_T] | HttpRpc[_T], stream: Any) -> None:
        self.code: StatusCode | None = None
        self.details = ""
        self._rpc, self._stream = rpc, stream
        self._messages: list[Any] = []
        self._bytes = 0

    def read(self) -> bool:
        """Take one more message. Returns False once the call has ended."""
        if self.code is not None:
            return False
        try:
            data = next(self._stream)
        except (StopIteration, grpc.RpcError):
            self.code, self.details = self._stream.code(), self._stream.details() or ""
            return False
        self._bytes += len(data)
        is_bounded = len(self._messages) < MAX_REPLIES and self._bytes <= MAX_BYTES
        bound = f"at most {MAX_REPLIES} messages and {MAX_BYTES >> 20} MiB"
        expect(is_bounded, f"{self._rpc.method}'s reply", bound, "more")
        try:
            self._messages.append(self._rpc.parse(data))
        except (DecodeError, ValueError, RecursionError):
            fail(f"{self._rpc.method}'s reply", "a well-formed message", data[:64])
        return True

    def advance(self, count: int = 1) -> None:
        """Take so many messages from the engine, or the rest. The check fails if the call does."""
        while count:
            if not self.read() or self._rpc.error_in(self._messages[-1]) is not None:
                self.expect_success()
                return
            count -= not self._rpc.is_preamble(self._messages[-1])

    def ends_within(self, seconds: float) -> bool:
        """Read to the end, unless that takes so long. Then cancel the call."""
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self.cancel()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            self.drain()
        finally:
            timer.cancel()
        return not late.is_set()

    def cancel(self) -> None:
        self._stream.cancel()

    def drain(self) -> "Call[_T]":
        while self.read():
            pass
        return self

    def error(self) -> str | None:
        """Describe the call's failure, whether it came as a status or inside a message."""
        if self.drain().code is not StatusCode.OK:
            return self._status()
        for message in self._messages:
            if (text := self._rpc.error_in(message)) is not None:
                return f"an error message: {text}"
        return None

    def expect_success(self) -> None:
        """Wait for the end. The check fails on an error, and is skipped on UNIMPLEMENTED."""
        if self.drain().code is StatusCode.UNIMPLEMENTED:
            raise Skipped(f"the server does not implement {self._rpc.method}")
        is_late = self.code is StatusCode.DEADLINE_EXCEEDED
        expected = "OK in time; a slow server needs a larger --timeout-s" if is_late else "OK"
        expect(self.error() is None, f"{self._rpc.method}'s outcome", expected, self.error())

    def result(self) -> _T:
        self.expect_success()
        try:
            return self._rpc.translate(self._messages)
        except (TypeError, AttributeError, LookupError) as error:  # JSON may have any shape.
            fail(f"{self._rpc.method}'s reply", "the protocol's fields and types", repr(error))

    def is_unanswered(self) -> bool:
        """Whether the call ended with a status that says nothing about its request."""
        return self.drain().code in _UNANSWERED

    def is_refused(self) -> bool:
        """Whether the request was refused, by a status or by a lone error message."""
        if self.drain().code is StatusCode.OK:
            return self.error() is not None and len(self._messages) == 1
        return self.is_invalid_argument()

    def is_invalid_argument(self) -> bool:
        """Whether the call ended with that status before any message, or with its equivalent."""
        if self.drain().code is StatusCode.OK and len(self._messages) == 1:
            return self._rpc.blames_request(self._messages[0])
        has_begun = not all(map(self._rpc.is_preamble, self._messages))
        return self.code is StatusCode.INVALID_ARGUMENT and not has_begun

    def text(self) -> str:
        """Everything that the server said: the status's details, then each message."""
        return self.drain().details + "".join(map(str, self._messages))

    def outline(self) -> str:
        """The whole call in one line, for a failure's message."""
        status, count = self._status(), len(self._messages)
        first = [" ".join(str(message).split()) for message in self._messages[:2]]
        return f"{status} after {count} messages {' | '.join(first)}".strip()

    def _status(self) -> str:
        self.drain()
        return f"{self.code.name if self.code else None} {self.details}".strip()


class Channel:
    """The checker's own connection. It belongs to the thread that runs the checks.

    It remembers every call that it starts, so that none outlives its check.
    """

    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self._http = endpoint.http
        self._channel: Any = None if self._http else endpoint.open(grpc)
        self._metadata, self._timeout_s = endpoint.metadata, timeout_s
        self._calls: list[Call[Any]] = []

    def start(self, rpc: Rpc[_T], timeout_s: float | None = None) -> Call[_T]:
        # On the wire a unary call is a stream of one message.
        send = self._channel.unary_stream(f"/{rpc.service}/{rpc.method}")
        stream = send(
            rpc.request.SerializeToString(),
            timeout=timeout_s or self._timeout_s,
            metadata=self._metadata,
        )
        self._calls.append(call := Call(rpc, stream))
        return call

    def start_http(self, rpc: HttpRpc[_T], timeout_s: float | None = None) -> Call[_T]:
        assert self._http is not None
        body = None if rpc.body is None else json.dumps(rpc.body).encode()
        seconds = timeout_s or self._timeout_s
        stream = HttpStream(self._http, rpc.method, body, self._metadata, seconds, MAX_BYTES)
        self._calls.append(call := Call(rpc, stream))
        return call

    def cancel_calls(self) -> None:
        while self._calls:
            call = self._calls.pop()
            call.cancel()
            if self._http:
                call.drain()  # Only its reader can release an HTTP call's connection.

    def close(self) -> None:
        self.cancel_calls()
        if self._channel is not None:
            self._channel.close()


def only_message(method: str, messages: list[Any]) -> Any:
    """Take a unary call's message. The check fails if there is not exactly one."""
    expect(len(messages) == 1, f"{method}'s replies", "1", len(messages))
    return messages[0]


def expect_refusal(call: Call[Any], what: str) -> None:
    expected = "INVALID_ARGUMENT before any message"
    expect(call.is_invalid_argument(), f"the answer to {what}", expected, call.outline())
