"""One worker with all its parts, as a codec sees it."""

from dataclasses import dataclass

from .deployment import Deployment
from .disaggregation import Handoff
from .engine_client import Worker, wait_for
from .scripting import Interceptor


@dataclass(frozen=True, slots=True)
class Site:
    worker: Worker
    deployment: Deployment
    handoff: Handoff
    stage: Interceptor
    port: int

    @property
    def held_requests(self) -> int:
        """Those that a rule keeps open while the engine has no work for them."""
        return sum(not self.worker.is_open(each) for each in self.stage.performances)

    async def unhealthy_reason(self) -> str | None:
        """Why the worker should get no requests, or None if it should."""
        if self.stage.script.is_unhealthy:
            return "a script makes this worker unhealthy"
        return await self.worker.unhealthy_reason()

    async def abort(self, request_id: str) -> bool:
        is_held = self.stage.abort(request_id) | self.handoff.abort(request_id)
        return await self.worker.abort(request_id) or is_held

    def abort_all(self) -> None:
        for request_id in self.stage.performances:
            self.stage.abort(request_id)
        self.handoff.rooms.abort_all()
        self.worker.abort_all()

    def cut_drain_short(self) -> None:
        self.abort_all()
        self.worker.may_close.set()

    async def drain(self, timeout_s: float) -> None:
        """Refuse new requests, abort those that outlast the timeout, and stop the engine."""
        self.worker.stopping.set()
        self.worker.cache_feed.close()
        for performance in self.stage.performances.values():
            if performance.may_stall:  # It would only ever time out.
                performance.abort()
        if self.worker.engine.load.suspensions:  # Paused requests would never finish.
            self.abort_all()
        if self.worker.holds and not await wait_for(self.worker.may_close, timeout_s):
            self.abort_all()
        await self.worker.stop()
