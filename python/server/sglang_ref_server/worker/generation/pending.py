"""A checked request, with the slow work that it still needs before the engine can take it."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, replace

from ...engine.events import Started, Update
from ...engine.request import Request

Step = Callable[[Request], Awaitable[Request]]
Run = Callable[["PendingRequest"], AsyncGenerator[Update, None]]


@dataclass(frozen=True, slots=True)
class PendingRequest:
    request: Request
    complete: Callable[[], Awaitable[Request]] | None = None
    log_timings: bool = False
    is_seeded: bool = False  # By its caller.
    on_started: Callable[[Started], None] | None = None

    def then(self, step: Step) -> "PendingRequest":
        async def complete() -> Request:
            return await step(await self.complete() if self.complete else self.request)

        return replace(self, complete=complete)

    def changed(self, change: Callable[[Request], Request]) -> "PendingRequest":
        """A quick change, which is made at once unless slow steps come before it."""

        async def step(request: Request) -> Request:
            return change(request)

        return self.then(step) if self.complete else replace(self, request=change(self.request))
