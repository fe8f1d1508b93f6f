"""Calls described as data, so that either client can make them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeAlias, TypeVar

from google.protobuf.message import DecodeError, Message

from sglang_scheduler.errors import ProtocolError, SchedulerError, ServerError

MAX_MESSAGE_BYTES = 256 << 20  # This is SGLang's limit, in both directions.

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)


def _raise(error: ServerError) -> NoReturn:
    raise error


@dataclass(frozen=True, slots=True)
class Rpc(Generic[_T]):
    """A call whose replies are all gathered before `decode` sees them."""

    path: str
    """Over HTTP, the method and a space come first."""
    payload: bytes
    decode: Callable[[list[bytes]], _T]
    retries: bool = True
    on_error: Callable[[ServerError], _T] = _raise
    """This gets the status that the last try ended with, and raises or returns an answer."""
    max_reply_bytes: int = MAX_MESSAGE_BYTES
    """The limit applies to all replies together."""

    def check_size(self, reply_bytes: int) -> None:
        if reply_bytes > self.max_reply_bytes:
            raise ProtocolError(f"{self.path} sent more than {self.max_reply_bytes >> 20} MiB")


@dataclass(frozen=True, slots=True)
class Series(Generic[_T]):
    """Calls that are made one after another, for an answer that no single one gives."""

    rpcs: Sequence[Rpc[Any]]
    combine: Callable[..., _T]
    """This gets each call's answer as an argument."""


Query: TypeAlias = Rpc[_T] | Series[_T]


@dataclass(frozen=True, slots=True)
class StreamRpc(Generic[_T]):
    """A call whose replies are handed on one at a time, as they come."""

    path: str
    payload: bytes
    read: Callable[[bytes], _T | None]
    """This decodes one reply, and returns None for one that holds nothing for the caller."""
    explain: Callable[[ServerError], SchedulerError] = lambda error: error
    """This turns the status that the call failed with into the error for the caller."""
    request_id: str = ""
    """A codec whose calls may not have their request's id gives the one to abort here."""


@dataclass(frozen=True, slots=True)
class Exchange(Generic[_T]):
    """A call with one reply, during which the caller's own code runs. It is never retried."""

    rpc: Rpc[_T]
    more: Iterable[bytes] = ()
    """These messages follow the first, and each is made only when there is room for it."""
    meanwhile: Iterable[Callable[[], object]] = ()
    """These jobs run while the call is open, because the server waits for them."""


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
