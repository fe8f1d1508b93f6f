"""What a front end tells the worker about a call, beside its parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

Operation = Literal["Generate", "Embed"]


class CallContext(Protocol):
    """The caller's end of one call."""

    # The worker appends each weight version under which it computes for the call.
    weight_versions: list[str]

    def headers(self) -> dict[str, str]:
        """Return the call's headers, without credentials."""

    def is_out_of_time(self) -> bool:
        """Tell whether a call that was cut off had reached its deadline."""

    def drop_connection(self) -> None:
        """Break the caller's connection, as a failing network would."""


class Prompt(NamedTuple):
    """A prompt as the caller sent it. Either part may be empty."""

    ids: Sequence[int] = ()
    text: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class CallInfo:
    """What rules and the journal see of a request before it is checked."""

    operation: Operation
    request_id: str
    prompt: Prompt
    # The journal keeps only the request's bytes, which take the least memory. `read` gets the
    # prompt and the whole request as JSON back from them.
    data: bytes
    read: Callable[[bytes], tuple[Prompt, str]]
    read_bytes: int = 0  # This is the memory that `read` itself holds on to.
