"""A call described as data, so that either client can make it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NoReturn, TypeVar

from google.protobuf.message import DecodeError, Message

from sglang_scheduler.errors import ProtocolError, ServerError

MAX_MESSAGE_BYTES = 256 << 20  # SGLang's limit in both directions.

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)


def _raise(error: ServerError) -> NoReturn:
    raise error


@dataclass(frozen=True, slots=True)
class Rpc(Generic[_T]):
    """A call whose replies are all gathered before `decode` sees them."""

    path: str
    payload: bytes
    decode: Callable[[list[bytes]], _T]
    retries: bool = True
    on_error: Callable[[ServerError], _T] = _raise
    """Takes the status that the last try ended with."""
    max_reply_bytes: int = MAX_MESSAGE_BYTES
    """Of all replies together."""

    def check_size(self, reply_bytes: int) -> None:
        if reply_bytes > self.max_reply_bytes:
            raise ProtocolError(f"{self.path} sent more than {self.max_reply_bytes >> 20} MiB")


@dataclass(frozen=True, slots=True)
class Exchange(Generic[_T]):
    """A call with one reply, during which the caller's own code runs. It is never retried."""

    rpc: Rpc[_T]
    more: Iterable[bytes] = ()
    """The messages after the first, each made when there is room for it."""
    meanwhile: Iterable[Callable[[], object]] = ()
    """What the server waits for before it replies."""


def unary(path: str, request: Message, reply: type[_M], convert: Callable[[_M], _T]) -> Rpc[_T]:
    def decode(replies: list[bytes]) -> _T:
        if len(replies) != 1:
            raise ProtocolError(f"{path} sent {len(replies)} replies instead of one")
        return convert(parse(reply, replies[0]))

    return Rpc(path, request.SerializeToString(), decode)


def parse(message_type: type[_M], data: bytes) -> _M:
    try:
        return message_type.FromString(data)
    except DecodeError as error:
        raise ProtocolError(f"the server sent a malformed {message_type.__name__}") from error
