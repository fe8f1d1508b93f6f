"""The RPCs that pause the engine, release its memory, and read and change its settings."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from sglang_scheduler.proto.admin import admin_pb2 as pb

from ... import logs
from ...config import LOG_LEVELS
from ...engine.load import Suspension
from ...engine.scheduler import Scheduler
from ...worker import checks
from ...worker.errors import invalid, quote
from ...worker.worker import Site
from .turns import Turns

_MODES = ("abort", "retract", "in_place")
_MOST_DELAY_S = 3600
_LIMITS = {  # Each setting's name in the engine, and its least value.
    "max_running_requests": ("max_running", 1),
    "max_queued_requests": ("max_queued", 0),
    "chunked_prefill_size": ("prefill_tokens_per_step", 1),
}


class Control:
    def __init__(self, site: Site, turns: Turns) -> None:
        self._site, self._worker, self._turns = site, site.worker, turns
        self._first_settings = self._settings()

    async def pause(self, message: pb.PauseRequest) -> pb.PauseResponse:
        if message.mode not in _MODES:
            raise invalid("mode", f"{quote(message.mode)} is not one of {', '.join(_MODES)}")
        if message.mode == "abort":
            self._site.abort_all()
        await self._worker.call(
            lambda own: own.suspend(Suspension.PAUSED, retract=message.mode == "retract")
        )
        return pb.PauseResponse()

    async def resume(self, _: pb.ResumeRequest) -> pb.ResumeResponse:
        await self._worker.call(lambda own: own.resume(Suspension.PAUSED))
        return pb.ResumeResponse()

    async def abort_all(self, _: pb.AbortAllRequest) -> pb.AbortAllResponse:
        self._site.abort_all()
        await self._worker.call(lambda _: None)
        return pb.AbortAllResponse()

    async def move_memory(self, message: pb.MemoryRequest, *, is_held: bool) -> pb.MemoryResponse:
        if not (message.weights or message.kv_cache):
            raise invalid("weights, kv_cache", "at least one must be set")
        for field, _ in message.ListFields():
            await self._turns.between_steps(self._mover(field.name, is_held), needs_weights=False)
        return pb.MemoryResponse()

    async def get_state(self, _: pb.GetStateRequest) -> pb.State:
        load, capacity = await self._worker.call(Scheduler.load), self._site.deployment.capacity
        return pb.State(
            settings=self._settings(),
            running=load.running,
            waiting=load.waiting,
            retracted=load.retracted,
            preparing=self._worker.completing_requests,
            page_size=capacity.page_size,
            total_pages=capacity.page_count,
            used_pages=load.used_tokens // capacity.page_size,
            cached_pages=load.cached_pages,
            steps=load.steps,
            is_paused=Suspension.PAUSED in load.suspensions,
            weights_released=Suspension.WEIGHTS_RELEASED in load.suspensions,
            kv_cache_released=Suspension.KV_RELEASED in load.suspensions,
            weight_version=load.weight_version,
        )

    async def set_state(self, message: pb.Settings) -> pb.State:
        given = {field.name: value for field, value in message.ListFields()}
        changes: dict[str, Any] = {
            own_name: checks.integer(name, given[name], least, 2**31 - 1)
            for name, (own_name, least) in _LIMITS.items()
            if name in given
        }
        if "step_delay_s" in given:
            changes["step_delay_s"] = checks.number(
                "step_delay_s", message.step_delay_s, 0, _MOST_DELAY_S
            )
        if "log_level" in given:
            if message.log_level.lower() not in LOG_LEVELS:
                problem = f"{quote(message.log_level)} is not one of {', '.join(LOG_LEVELS)}"
                raise invalid("log_level", problem)
            logs.PACKAGE.setLevel(message.log_level.upper())
        await self._worker.call(
            lambda own: own.set_limits(dataclasses.replace(own.limits, **changes))
        )
        return await self.get_state(pb.GetStateRequest())

    async def reset(self, _: pb.ResetRequest) -> pb.ResetResponse:
        await self._site.stage.clear()
        self._site.abort_all()
        await self._worker.reset()
        if self._worker.engine.load.suspensions:
            await self.move_memory(pb.MemoryRequest(weights=True, kv_cache=True), is_held=True)
            await self.resume(pb.ResumeRequest())
        if self._settings() != self._first_settings:
            await self.set_state(self._first_settings)
        return pb.ResetResponse()

    def _mover(self, part: str, is_held: bool) -> Callable[[Scheduler], None]:
        weights = self._site.deployment.capabilities.weights

        def move(scheduler: Scheduler) -> None:
            reason = Suspension.WEIGHTS_RELEASED if part == "weights" else Suspension.KV_RELEASED
            if is_held == (reason not in scheduler.load().suspensions):
                return
            if weights is not None and part == "weights":
                (weights.restore_weights if is_held else weights.release_weights)()
            elif weights is not None:
                (weights.restore_kv if is_held else weights.release_kv)()
            if is_held:
                scheduler.resume(reason)
                return
            scheduler.suspend(reason, retract=part == "kv_cache")
            if part == "kv_cache":
                scheduler.flush_cache()

        return move

    def _settings(self) -> pb.Settings:
        limits = self._worker.engine.load.limits
        return pb.Settings(
            **{name: getattr(limits, own_name) for name, (own_name, _) in _LIMITS.items()},
            step_delay_s=limits.step_delay_s,
            log_level=logging.getLevelName(logs.PACKAGE.getEffectiveLevel()).lower(),
        )
