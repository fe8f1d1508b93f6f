"""The RPCs that pause the engine, release its memory, change its settings and record experts."""

import dataclasses

from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...engine.load import Suspension
from ...worker.control.settings import Settings
from ...worker.worker import Worker


class ControlRpcs:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def pause(self, message: pb.PauseRequest) -> pb.PauseResponse:
        await self._worker.pausing.pause(message.mode)
        return pb.PauseResponse()

    async def resume(self, _: pb.ResumeRequest) -> pb.ResumeResponse:
        await self._worker.pausing.resume()
        return pb.ResumeResponse()

    async def abort_all(self, _: pb.AbortAllRequest) -> pb.AbortAllResponse:
        self._worker.abort_all()
        await self._worker.settled_load()
        return pb.AbortAllResponse()

    async def release_memory(self, parts: pb.MemoryRequest) -> pb.MemoryResponse:
        await self._worker.pausing.release_memory(weights=parts.weights, kv_cache=parts.kv_cache)
        return pb.MemoryResponse()

    async def resume_memory(self, parts: pb.MemoryRequest) -> pb.MemoryResponse:
        await self._worker.pausing.resume_memory(weights=parts.weights, kv_cache=parts.kv_cache)
        return pb.MemoryResponse()

    async def get_state(self, _: pb.GetStateRequest) -> pb.State:
        return await self._state()

    async def set_state(self, message: pb.Settings) -> pb.State:
        given = {field.name: value for field, value in message.ListFields()}
        await self._worker.settings.change(Settings(**given))
        return await self._state()

    async def start_expert_record(self, _: pb.ExpertRecordRequest) -> pb.ExpertRecordResponse:
        await self._worker.expert_recording.start()
        return pb.ExpertRecordResponse()

    async def stop_expert_record(self, _: pb.ExpertRecordRequest) -> pb.ExpertRecordResponse:
        await self._worker.expert_recording.stop()
        return pb.ExpertRecordResponse()

    async def dump_expert_record(self, _: pb.ExpertRecordRequest) -> pb.DumpExpertRecordResponse:
        return pb.DumpExpertRecordResponse(path=str(await self._worker.expert_recording.dump()))

    async def reset(self, _: pb.ResetRequest) -> pb.ResetResponse:
        await self._worker.reset()
        return pb.ResetResponse()

    async def _state(self) -> pb.State:
        report = await self._worker.settled_load()
        load, capacity = report.engine, report.capacity
        return pb.State(
            settings=pb.Settings(**dataclasses.asdict(self._worker.settings.read())),
            running=load.running,
            waiting=load.waiting,
            retracted=load.retracted,
            preparing=report.preparing,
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
