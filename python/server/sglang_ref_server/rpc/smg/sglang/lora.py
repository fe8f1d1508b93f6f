"""The three LoRA RPCs. A failure that the caller could not foresee is a reply that says why."""

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....worker.errors import Infeasible
from ....worker.worker import Worker


class LoraRpcs:
    def __init__(self, worker: Worker) -> None:
        self._loader, self._adapters = worker.adapter_loader, worker.adapters

    async def load(self, message: pb.LoadLoRAAdapterRequest) -> pb.LoadLoRAAdapterResponse:
        problem = ""
        try:
            await self._loader.from_folder(
                lora_id=message.lora_id,
                name=message.lora_name,
                path=message.lora_path,
                pinned=message.pinned,
            )
        except Infeasible as error:
            problem = error.message
        return pb.LoadLoRAAdapterResponse(
            success=not problem, message=problem, loaded_lora_ids=self._ids()
        )

    async def unload(self, message: pb.UnloadLoRAAdapterRequest) -> pb.UnloadLoRAAdapterResponse:
        problem = ""
        try:
            self._loader.unload(lora_id=message.lora_id, name=message.lora_name)
        except Infeasible as error:
            problem = error.message
        return pb.UnloadLoRAAdapterResponse(
            success=not problem, message=problem, loaded_lora_ids=self._ids()
        )

    async def describe(
        self, _: pb.ListLoadedLoRAAdaptersRequest
    ) -> pb.ListLoadedLoRAAdaptersResponse:
        reply = pb.ListLoadedLoRAAdaptersResponse()
        for slot in self._adapters:
            reply.loaded_adapters.add(
                lora_id=slot.lora_id,
                lora_name=slot.adapter.name,
                lora_path=slot.path,
                pinned=slot.pinned,
            )
        return reply

    def _ids(self) -> list[str]:
        return [slot.lora_id for slot in self._adapters]
