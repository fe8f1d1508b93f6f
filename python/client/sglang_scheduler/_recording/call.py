"""One recorded call, and its line of JSON. docs/reference/recordings.md describes the keys."""

import base64
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from grpc import StatusCode

_T = TypeVar("_T")
Trailers = list[tuple[str, str | bytes]]
METADATA_KEY = re.compile(r"[a-z0-9_.-]+")


@dataclass(slots=True)
class Call:
    """One RPC. A unary request or reply is a stream of one, as it is on the wire.

    A call without timing has None in `started_at` and `duration_s`, and no times of messages.
    """

    method: str
    requests: list[bytes] = field(default_factory=list)
    replies: list[bytes] = field(default_factory=list)
    status: str | None = "OK"
    """This names a gRPC status. It is None if the call was still open when the recorder stopped."""
    details: str = ""
    trailers: Trailers = field(default_factory=list)
    case: str = ""
    abandoned: bool = False
    """The caller cancelled or ran out of time, so the status is not the server's."""
    truncated: bool = False
    """The recorder left out messages, so the call cannot be played."""
    started_at: float | None = None
    """This is in seconds since 1970. The other times are in seconds since this one."""
    request_times_s: list[float] = field(default_factory=list)
    reply_times_s: list[float] = field(default_factory=list)
    duration_s: float | None = None
    timeout_s: float | None = None
    """The caller's deadline."""
    run: int = 0
    """The reader counts how many runs of the recorder came before this call's in the file."""


def to_json(call: Call) -> dict[str, Any]:
    optional = {
        "abandoned": call.abandoned or None,
        "truncated": call.truncated or None,
        "started_at": call.started_at,
        "request_times_s": call.request_times_s or None,
        "reply_times_s": call.reply_times_s or None,
        "duration_s": call.duration_s,
        "timeout_s": call.timeout_s,
    }
    return {
        **({"case": call.case} if call.case else {}),
        "method": call.method,
        "status": call.status,
        "details": call.details,
        "trailers": [[k, _base64(v) if isinstance(v, bytes) else v] for k, v in call.trailers],
        **{key: value for key, value in optional.items() if value is not None},
        "requests": list(map(_base64, call.requests)),
        "replies": list(map(_base64, call.replies)),
    }


def from_json(line: dict[str, Any]) -> Call:
    """Raise a ValueError that names the key, if one is missing or holds the wrong thing."""

    def value(key: str, parse: Callable[[Any], _T], what: str, default: _T) -> _T:
        try:
            return default if line.get(key) is None else parse(line[key])
        except (ValueError, TypeError, KeyError, OverflowError):
            raise ValueError(f"{key} must be {what}") from None

    if missing := [key for key in ("method", "status", "requests", "replies") if key not in line]:
        raise ValueError(f"the call has no {missing[0]}")
    messages, times, seconds = "a list of base64 strings", "a list of seconds", "seconds, from 0"
    call = Call(
        method=value("method", _text, "text", ""),
        requests=value("requests", _list_of(_bytes), messages, []),
        replies=value("replies", _list_of(_bytes), messages, []),
        status=value("status", lambda name: StatusCode[name].name, "a gRPC status's name", None),
        details=value("details", _text, "text", ""),
        trailers=value("trailers", _list_of(_trailer), "a list of pairs that gRPC can send", []),
        case=value("case", _text, "text", ""),
        abandoned=value("abandoned", _flag, "true or false", False),
        truncated=value("truncated", _flag, "true or false", False),
        started_at=value("started_at", _seconds, seconds, None),
        request_times_s=value("request_times_s", _list_of(_seconds), times, []),
        reply_times_s=value("reply_times_s", _list_of(_seconds), times, []),
        duration_s=value("duration_s", _seconds, seconds, None),
        timeout_s=value("timeout_s", _seconds, seconds, None),
    )
    if not call.method.startswith("/"):
        raise ValueError("method must be an RPC's full path, such as /package.Service/Method")
    check_times(call)
    return call


def check_times(call: Call) -> None:
    if call.request_times_s and len(call.request_times_s) != len(call.requests):
        raise ValueError("request_times_s must have one time for each request")
    if call.reply_times_s and len(call.reply_times_s) != len(call.replies):
        raise ValueError("reply_times_s must have one time for each reply")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _bytes(value: Any) -> bytes:
    return base64.b64decode(_text(value), validate=True)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    value.encode()  # JSON can spell half of a surrogate pair, which gRPC cannot send.
    return value


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError
    return value


def _seconds(value: Any) -> float:
    if isinstance(value, bool) or not 0 <= value < math.inf:
        raise ValueError
    return float(value)


def _trailer(pair: Any) -> tuple[str, str | bytes]:
    key, value = _list_of(_text)(pair)
    if not METADATA_KEY.fullmatch(key):
        raise ValueError
    return key, _bytes(value) if key.endswith("-bin") else value


def _list_of(parse: Callable[[Any], _T]) -> Callable[[Any], list[_T]]:
    def parse_all(values: Any) -> list[_T]:
        if not isinstance(values, list):
            raise TypeError
        return list(map(parse, values))

    return parse_all
