"""The RPCs that pause the engine, release its memory, and load adapters."""

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...front_end import control
from ...worker import checks
from ...worker.errors import Infeasible
from ...worker.worker import Worker
from .unserved import Hints


class ControlRpcs:
    def __init__(self, worker: Worker, hints: Hints) -> None:
        self._pausing, self._hints = worker.pausing, hints
        self._worker, self._loader = worker, worker.adapter_loader

    async def pause(self, message: pb.PauseGenerationRequest) -> pb.GenerationPauseResponse:
        mode = message.mode if message.HasField("mode") else "abort"
        await self._pausing.pause(checks.one_of("mode", mode, control.PAUSE_MODES))
        return pb.GenerationPauseResponse(message=control.PAUSED, status="ok")

    async def resume(self, message: pb.ContinueGenerationRequest) -> pb.GenerationPauseResponse:
        self._hints.check(message, "torch_empty_cache")
        await self._pausing.resume()
        return pb.GenerationPauseResponse(message=control.CONTINUED, status="ok")

    async def release_memory(
        self, message: pb.ReleaseMemoryOccupationRequest
    ) -> pb.MemoryOccupationResponse:
        await control.move_memory(self._pausing.release_memory, message.tags.items)
        return pb.MemoryOccupationResponse()

    async def resume_memory(
        self, message: pb.ResumeMemoryOccupationRequest
    ) -> pb.MemoryOccupationResponse:
        await control.move_memory(self._pausing.resume_memory, message.tags.items)
        return pb.MemoryOccupationResponse()

    async def load_adapter(self, message: pb.LoadLoraAdapterRequest) -> pb.LoraUpdateResponse:
        try:
            await control.load_adapter(
                self._worker,
                lora_id=message.lora_id,
                name=message.lora_name,
                path=message.lora_path,
                pinned=message.pinned,
            )
        except Infeasible as error:
            return self._adapter_reply(error.message)
        return self._adapter_reply(None)

    async def unload_adapter(self, message: pb.UnloadLoraAdapterRequest) -> pb.LoraUpdateResponse:
        try:
            self._loader.unload(lora_id=message.lora_id, name=message.lora_name)
        except Infeasible as error:
            return self._adapter_reply(error.message)
        return self._adapter_reply(None)

    def _adapter_reply(self, problem: str | None) -> pb.LoraUpdateResponse:
        loaded = control.adapter_paths(self._worker)
        return pb.LoraUpdateResponse(
            success=problem is None, error_message=problem, loaded_adapters=loaded
        )
