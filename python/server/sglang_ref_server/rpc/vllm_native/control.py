"""The RPCs with which a trainer pauses the engine, frees its memory and names its weights."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from ...engine.load import Load, Suspension
from ...worker import checks
from ...worker.errors import CallError, ErrorKind, invalid
from ...worker.worker import Worker

_TAGS = ("weights", "kv_cache", "scheduling")
_DEEPEST_SLEEP = 2


class ControlRpcs:
    """Runs one change at a time, since each takes several steps. It belongs to the event loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._pausing, self._lock = worker, worker.pausing, asyncio.Lock()

    async def pause(self, message: pb.PauseGenerationRequest) -> pb.PauseGenerationResponse:
        async with self._changing("PauseGeneration"):
            clears = message.clear_cache or not message.HasField("clear_cache")
            await self._pause(message.mode, clears_cache=clears)
        return pb.PauseGenerationResponse()

    async def resume(self, _: pb.ResumeGenerationRequest) -> pb.ResumeGenerationResponse:
        async with self._changing("ResumeGeneration"):
            await self._pausing.resume()
        return pb.ResumeGenerationResponse()

    async def sleep(self, message: pb.SleepRequest) -> pb.SleepResponse:
        async with self._changing("Sleep"):
            level = message.level if message.HasField("level") else 1
            checks.integer("level", level, 0, _DEEPEST_SLEEP)
            await self._pause(message.mode, clears_cache=level > 0)
            if level:
                await self._pausing.release_memory(weights=True, kv_cache=True)
        return pb.SleepResponse()

    async def wake_up(self, message: pb.WakeUpRequest) -> pb.WakeUpResponse:
        async with self._changing("WakeUp"):
            tags = {checks.one_of("tags", tag, _TAGS) for tag in set(message.tags)} or set(_TAGS)
            weights, kv_cache = "weights" in tags, "kv_cache" in tags
            if weights or kv_cache:
                await self._pausing.resume_memory(weights=weights, kv_cache=kv_cache)
            if (await self._state()).suspensions == {Suspension.PAUSED}:
                await self._pausing.resume()
        return pb.WakeUpResponse()

    async def set_version(
        self, message: pb.UpdateWeightVersionRequest
    ) -> pb.UpdateWeightVersionResponse:
        async with self._changing("UpdateWeightVersion"):
            await self._worker.weights.set_version(message.weight_version, "weight_version")
        return pb.UpdateWeightVersionResponse()

    async def is_paused(self, _: pb.IsPausedRequest) -> pb.IsPausedResponse:
        return pb.IsPausedResponse(paused=Suspension.PAUSED in (await self._state()).suspensions)

    async def is_sleeping(self, _: pb.IsSleepingRequest) -> pb.IsSleepingResponse:
        """To vLLM, a pause is a sleep of level 0."""
        return pb.IsSleepingResponse(sleeping=bool((await self._state()).suspensions))

    async def version(self, _: pb.GetWeightVersionRequest) -> pb.GetWeightVersionResponse:
        return pb.GetWeightVersionResponse(weight_version=(await self._state()).weight_version)

    async def _state(self) -> Load:
        return (await self._worker.settled_load()).engine

    @contextlib.asynccontextmanager
    async def _changing(self, method: str) -> AsyncIterator[None]:
        if not self._worker.deployment.config.enable_admin:
            raise CallError(ErrorKind.WRONG_STATE, f"{method} needs --enable-admin")
        async with self._lock:
            yield

    async def _pause(self, mode: int, *, clears_cache: bool) -> None:
        if mode in (pb.PAUSE_MODE_UNSPECIFIED, pb.PAUSE_MODE_ABORT):
            await self._pausing.pause("abort")
        elif mode == pb.PAUSE_MODE_WAIT:
            await self._pausing.pause_when_done()
        elif mode == pb.PAUSE_MODE_KEEP:
            await self._pausing.pause("in_place")
        else:
            raise invalid("mode", f"{mode} is not a PauseMode")
        if clears_cache:
            await self._pausing.pause("retract")
            await self._worker.flush_cache(0)
