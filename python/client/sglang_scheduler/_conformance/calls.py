"""A raw call, whose replies are kept as they came."""

from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from sglang_scheduler._conformance.verdicts import Skipped, expect, fail

# Far above what any check asks for. They end a stream that a broken server never would.
MAX_REPLIES, MAX_BYTES = 100_000, 256 << 20


class Call:
    """It has begun once it is made. Only what is read of it is in `replies`."""

    def __init__(self, method: str, stream: Any, reply_type: Any) -> None:
        self.method = method
        self.replies: list[Any] = []
        self.code: StatusCode | None = None
        self.details = ""
        self._stream, self._reply_type, self._bytes = stream, reply_type, 0

    def read(self) -> bool:
        """Take one more reply. False once the call has ended."""
        if self.code is not None:
            return False
        try:
            data = next(self._stream)
        except (StopIteration, grpc.RpcError):
            self.code, self.details = self._stream.code(), self._stream.details() or ""
            return False
        self._bytes += len(data)
        is_bounded = len(self.replies) < MAX_REPLIES and self._bytes <= MAX_BYTES
        bound = f"at most {MAX_REPLIES} messages and {MAX_BYTES >> 20} MiB"
        expect(is_bounded, f"{self.method}'s reply", bound, "more")
        try:
            self.replies.append(self._reply_type.FromString(data))
        except DecodeError:
            fail(f"{self.method}'s reply", "a well-formed message", data[:64])
        return True

    def cancel(self) -> None:
        self._stream.cancel()

    def drain(self) -> "Call":
        while self.read():
            pass
        return self

    def status(self) -> str:
        self.drain()
        return f"{self.code.name if self.code else None} {self.details}".strip()

    def error(self) -> str | None:
        """A failure in either of its forms: a status, or an `error` message."""
        if self.drain().code is not StatusCode.OK:
            return self.status()
        for reply in self.replies:
            if "error" in reply.DESCRIPTOR.fields_by_name and reply.HasField("error"):
                return f"an error message: {reply.error.message}"
        return None

    def succeeded(self) -> list[Any]:
        if self.drain().code is StatusCode.UNIMPLEMENTED:
            raise Skipped(f"the server does not implement {self.method}")
        expect(self.error() is None, f"{self.method}'s outcome", "OK", self.error())
        return self.replies

    def only_reply(self) -> Any:
        replies = self.succeeded()
        expect(len(replies) == 1, f"{self.method}'s replies", "1", len(replies))
        return replies[0]

    def bodies(self, kind: str) -> list[Any]:
        """Generate's chunks or completes."""
        return [getattr(reply, kind) for reply in self.succeeded() if reply.HasField(kind)]

    def is_refused(self) -> bool:
        """By INVALID_ARGUMENT, or by the `error` message of the older revisions."""
        if self.drain().code is StatusCode.OK:
            return self.error() is not None and len(self.replies) == 1
        return self.code is StatusCode.INVALID_ARGUMENT and not self.replies

    def outline(self) -> str:
        """The whole call in a line, for a failure's message."""
        replies = [" ".join(str(reply).split()) for reply in self.drain().replies[:2]]
        return f"{self.status()} after {len(self.replies)} messages {' | '.join(replies)}".strip()


def expect_refusal(call: Call, what: str) -> None:
    holds = call.drain().code is StatusCode.INVALID_ARGUMENT and not call.replies
    expect(holds, f"the answer to {what}", "INVALID_ARGUMENT before any message", call.outline())
