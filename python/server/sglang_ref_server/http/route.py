"""A route as a plain function from a call to its answer."""

import enum
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ..front_end.ignored import IgnoredFields
from ..front_end.ports import Ports
from ..worker.context import CallContext
from ..worker.worker import Worker
from .errors import ErrorShape, in_stream, nested
from .fields import Fields

PROMETHEUS = "text/plain; version=0.0.4"


class Call(CallContext, Protocol):
    """One HTTP request, whose body has been read. It is the worker's `CallContext` too."""

    data: bytes
    query: Mapping[str, str]
    path_values: Mapping[str, str]  # These fill a `{name}` at the end of the route's path.

    def body(self) -> Fields:
        """Return the body as a JSON object, or raise `Malformed`."""


@dataclass(frozen=True, slots=True)
class Json:
    value: Any  # Bytes are JSON already.
    status: int = 200


@dataclass(frozen=True, slots=True)
class Text:
    text: str = ""
    status: int = 200
    content_type: str = "text/plain"


@dataclass(frozen=True, slots=True)
class Events:
    """Server-sent events, each a JSON value or its bytes. `[DONE]` follows the last.

    An error before the first event is an ordinary error reply, and a later one is a last event.
    The generator is closed when the caller leaves.
    """

    events: AsyncGenerator[Any, None]
    error_shape: ErrorShape = in_stream


Answer = Json | Text | Events


class Audience(enum.Enum):
    ANYONE = enum.auto()  # Orchestrators' probes cannot send a key.
    CALLERS = enum.auto()  # It needs `--api-key`, if that is set.
    OPERATORS = enum.auto()  # It is always served, but behind `--admin-api-key` if that is set.
    ADMINS = enum.auto()  # It is behind that key too, and served only with `--enable-admin`.


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    handler: Callable[[Call], Awaitable[Answer]]
    methods: tuple[str, ...] = ("POST",)
    audience: Audience = Audience.CALLERS
    error_shape: ErrorShape = nested  # A `CallError` from the handler is reported so.


@dataclass(frozen=True, slots=True)
class Served:
    """What one worker's routes are made from."""

    worker: Worker
    port: int
    ignored: IgnoredFields
    ports: Ports
    metrics: Callable[[], bytes] | None  # This gives Prometheus's text, under --enable-metrics.
