"""A checked request, with the slow work that it still needs before the engine can take it."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, replace

from ...engine.events import Started, Update
from ...engine.request import Request
from ..calls import OpenCall
from .params import Decode, Grammar, Prefill

Step = Callable[[Request], Awaitable[Request]]
Updates = AsyncGenerator[Update, None]
Run = Callable[["PendingRequest"], Updates]


@dataclass(frozen=True, slots=True)
class PendingRequest:
    """`prepare` runs the steps in order, and is None if `request` is ready as it is."""

    request: Request
    prepare: Callable[[], Awaitable[Request]] | None = None
    log_timings: bool = False
    is_seeded: bool = False  # The caller chose the seed.
    outlives_caller: bool = False  # Once its output has begun, only an abort ends it early.
    transfer: Prefill | Decode | None = None
    grammar: Grammar | None = None  # A step compiles this into the request's constraint.
    on_started: Callable[[Started], None] | None = None
    watch: Callable[[OpenCall, Updates], Updates] | None = None  # The call's updates pass it.

    def add_step(self, step: Step) -> "PendingRequest":
        async def prepare() -> Request:
            return await step(await self.prepare() if self.prepare else self.request)

        return replace(self, prepare=prepare)

    def map(self, change: Callable[[Request], Request]) -> "PendingRequest":
        """Make a quick change: at once, unless slow steps come before it."""

        async def step(request: Request) -> Request:
            return change(request)

        return self.add_step(step) if self.prepare else replace(self, request=change(self.request))
