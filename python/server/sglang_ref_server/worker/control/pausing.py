"""Pausing the engine, and releasing its memory while a trainer needs the device."""

import asyncio
from collections.abc import Callable
from functools import partial

from ...backend import NoMemoryError
from ...engine.load import Suspension
from ...engine.loop import FatalError
from ...engine.scheduler import Scheduler
from .. import checks
from ..deployment import Deployment
from ..engine_client import EngineClient
from ..errors import backend_errors, invalid

_MODES = ("abort", "retract", "in_place")
_POLL_S = 0.01


class Pausing:
    """Suspends the engine and lifts its suspensions. Doing either twice is harmless.

    Its public methods belong to the event loop. Memory moves on the engine's thread, in the same
    command that changes the suspension, so no step ever runs without its weights or its KV pool.
    """

    def __init__(
        self, engine: EngineClient, deployment: Deployment, abort_all: Callable[[], None]
    ) -> None:
        self._engine, self._abort_all = engine, abort_all
        self._weights = deployment.capabilities.weights

    async def pause(self, mode: str) -> None:
        if checks.one_of("mode", mode, _MODES) == "abort":
            self._abort_all()
        await self._engine.call(
            lambda scheduler: scheduler.suspend(Suspension.PAUSED, retract=mode == "retract")
        )

    async def pause_when_done(self) -> None:
        """Let the running samples finish, and start no others. A cancel leaves it unpaused."""

        def pause_if_done(scheduler: Scheduler) -> bool:
            scheduler.admit(False)
            if not scheduler.can_step:
                scheduler.suspend(Suspension.PAUSED, retract=False)
                return True
            return False

        async def wait() -> None:
            try:
                while not await self._engine.call(pause_if_done):
                    await asyncio.sleep(_POLL_S)
            finally:
                self._engine.core.post(lambda scheduler: scheduler.admit(True))

        await self._engine.unless_stopping(wait)

    async def resume(self) -> None:
        await self._engine.call(lambda scheduler: scheduler.resume(Suspension.PAUSED))

    async def release_memory(self, *, weights: bool, kv_cache: bool) -> None:
        await self._move(self._release, weights, kv_cache)

    async def resume_memory(self, *, weights: bool, kv_cache: bool) -> None:
        await self._move(self._restore, weights, kv_cache)

    async def _move(
        self, move: Callable[[Suspension, Scheduler], None], weights: bool, kv_cache: bool
    ) -> None:
        if not (weights or kv_cache):
            raise invalid("weights, kv_cache", "at least one must be set")
        parts = [Suspension.WEIGHTS_RELEASED] * weights + [Suspension.KV_RELEASED] * kv_cache

        def command(scheduler: Scheduler) -> None:
            for part in parts:
                move(part, scheduler)

        with backend_errors("weights, kv_cache"):
            await self._engine.unless_stopping(partial(self._engine.call, command))

    def _release(self, part: Suspension, scheduler: Scheduler) -> None:
        if part in scheduler.load().suspensions:
            return
        is_kv = part is Suspension.KV_RELEASED
        if self._weights is not None:
            try:
                (self._weights.release_kv if is_kv else self._weights.release_weights)()
            except NoMemoryError:  # There was no room for the copy, so nothing was dropped.
                raise
            except Exception as error:
                raise FatalError(f"a release of memory failed midway: {error!r}") from error
        scheduler.suspend(part, retract=is_kv)
        if is_kv:
            scheduler.flush_cache()

    def _restore(self, part: Suspension, scheduler: Scheduler) -> None:
        if part not in scheduler.load().suspensions:
            return
        if self._weights is not None:
            is_kv = part is Suspension.KV_RELEASED
            (self._weights.restore_kv if is_kv else self._weights.restore_weights)()
        scheduler.resume(part)
