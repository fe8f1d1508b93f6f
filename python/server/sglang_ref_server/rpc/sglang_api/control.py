"""The RPCs that pause the engine, release its memory, and load adapters."""

from collections.abc import Sequence

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...worker import checks
from ...worker.errors import Infeasible
from ...worker.worker import Worker
from .unserved import Hints

_PAUSE_MODES = ("abort", "in_place", "retract")
_TAGS = ("weights", "kv_cache", "cuda_graph")


class ControlRpcs:
    def __init__(self, worker: Worker, hints: Hints) -> None:
        self._pausing, self._hints = worker.pausing, hints
        self._loader, self._adapters = worker.adapter_loader, worker.adapters

    async def pause(self, message: pb.PauseGenerationRequest) -> pb.GenerationPauseResponse:
        mode = message.mode if message.HasField("mode") else "abort"
        await self._pausing.pause(checks.one_of("mode", mode, _PAUSE_MODES))
        return pb.GenerationPauseResponse(message="generation is paused", status="ok")

    async def resume(self, message: pb.ContinueGenerationRequest) -> pb.GenerationPauseResponse:
        self._hints.check(message, "torch_empty_cache")
        await self._pausing.resume()
        return pb.GenerationPauseResponse(message="generation goes on", status="ok")

    async def release_memory(
        self, message: pb.ReleaseMemoryOccupationRequest
    ) -> pb.MemoryOccupationResponse:
        if any((parts := _parts(message.tags.items)).values()):
            await self._pausing.release_memory(**parts)
        return pb.MemoryOccupationResponse()

    async def resume_memory(
        self, message: pb.ResumeMemoryOccupationRequest
    ) -> pb.MemoryOccupationResponse:
        if any((parts := _parts(message.tags.items)).values()):
            await self._pausing.resume_memory(**parts)
        return pb.MemoryOccupationResponse()

    async def load_adapter(self, message: pb.LoadLoraAdapterRequest) -> pb.LoraUpdateResponse:
        name, path = checks.name("lora_name", message.lora_name), message.lora_path
        try:
            await self._loader.from_folder(
                lora_id=message.lora_id or name, name=name, path=path, pinned=message.pinned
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
        loaded = {slot.adapter.name: slot.path for slot in self._adapters}
        return pb.LoraUpdateResponse(
            success=problem is None, error_message=problem, loaded_adapters=loaded
        )


def _parts(tags: Sequence[str]) -> dict[str, bool]:
    """No tag means all. Our graphs go with the memory that they read, so their tag adds nothing."""
    given = {checks.one_of("tags", tag, _TAGS) for tag in set(tags)} or _TAGS
    return {part: part in given for part in ("weights", "kv_cache")}
