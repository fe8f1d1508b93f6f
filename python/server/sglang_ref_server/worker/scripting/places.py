"""Keeps a stalled call's running places, although the engine has nothing to compute for it."""

import contextlib

from ...engine.request import Claim
from ..engine_client import EngineClient
from ..errors import CallError, error_of


class Places:
    """One call's claim on the engine's places. It belongs to the event loop."""

    def __init__(self, engine: EngineClient) -> None:
        self.claim: Claim | None = None  # The call's request has to carry this.
        self.are_kept = False
        self._engine = engine

    async def take(self, samples: int) -> None:
        """Take places before the request runs, or raise the error that would refuse it."""
        claim = self.keep(samples)
        if fault := await self._engine.call(lambda scheduler: scheduler.add_claim(claim)):
            raise error_of(fault)

    def pass_on(self) -> None:
        """Note that the request is about to run in the places that were taken for it."""
        self.are_kept = False

    def keep(self, samples: int) -> Claim:
        """Keep the places of the request that is about to run, also once it has finished."""
        places = min(samples, self._engine.load.limits.max_running)
        self.claim, self.are_kept = Claim(places), True
        return self.claim

    async def give_up(self) -> None:
        """Wait until the places are free, so that no report counts a call that has ended."""
        if claim := self.claim:
            with contextlib.suppress(CallError):  # An engine that has stopped has no places.
                await self._engine.call(lambda scheduler: scheduler.end_claim(claim))
            self.claim, self.are_kept = None, False

    def abandon(self) -> None:
        """Free any places without waiting."""
        if claim := self.claim:
            self._engine.core.post(lambda scheduler: scheduler.end_claim(claim))
            self.claim, self.are_kept = None, False
