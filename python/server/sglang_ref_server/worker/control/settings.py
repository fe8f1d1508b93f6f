"""The settings that can be changed while a worker serves."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from ... import logs
from ...config import LOG_LEVELS
from ...engine.scheduler import Scheduler
from .. import checks
from ..engine_client import EngineClient

MOST_DELAY_S = 3600
# Each limit has a name in the engine, and a least value.
_LIMITS = {
    "max_running_requests": ("max_running", 1),
    "max_queued_requests": ("max_queued", 0),
    "chunked_prefill_size": ("prefill_tokens_per_step", 1),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """In a change, None leaves a setting as it is."""

    max_running_requests: int | None = None
    max_queued_requests: int | None = None
    chunked_prefill_size: int | None = None
    step_delay_s: float | None = None
    log_level: str | None = None  # All workers of a process share one log.


class LiveSettings:
    """Reads and changes the settings on the event loop, and remembers those of the start."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._first = self.read()

    def read(self) -> Settings:
        limits = self._engine.load.limits
        return Settings(
            **{name: getattr(limits, own_name) for name, (own_name, _) in _LIMITS.items()},
            step_delay_s=limits.step_delay_s,
            log_level=logging.getLevelName(logs.PACKAGE.getEffectiveLevel()).lower(),
        )

    async def change(self, wanted: Settings) -> None:
        """Change all that is given, or nothing if one value is refused."""
        changes: dict[str, Any] = {
            own_name: checks.integer(name, value, least, 2**31 - 1)
            for name, (own_name, least) in _LIMITS.items()
            if (value := getattr(wanted, name)) is not None
        }
        if (delay_s := wanted.step_delay_s) is not None:
            changes["step_delay_s"] = checks.number("step_delay_s", delay_s, 0, MOST_DELAY_S)
        if (level := wanted.log_level) is not None:
            checks.one_of("log_level", level.lower(), LOG_LEVELS)

        def apply(scheduler: Scheduler) -> None:
            scheduler.set_limits(replace(scheduler.limits, **changes))
            if level is not None:
                logs.PACKAGE.setLevel(level.upper())

        await self._engine.call(apply)

    async def reset(self) -> None:
        if self.read() != self._first:
            await self.change(self._first)
