"""The three LoRA RPCs. A failure is a reply that says why."""

from functools import partial

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....backend import ADAPTER_FILES, InputError
from ....worker import checks, executors, limits
from ....worker.control.adapters import Slot
from ....worker.control.paths import confine
from ....worker.deployment import Deployment
from ....worker.errors import quote


class Lora:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment, self._adapters = deployment, deployment.adapters

    async def load(self, message: pb.LoadLoRAAdapterRequest) -> pb.LoadLoRAAdapterResponse:
        checks.request_id("lora_id", message.lora_id)
        checks.count("lora_name", len(message.lora_name), limits.NAME_CHARS, "characters")
        checks.count("lora_path", len(message.lora_path), limits.PATH_CHARS, "characters")
        problem, load = "", self._deployment.capabilities.load_adapter
        try:
            if load is None:
                raise InputError("only real causal models take adapters")
            folder = confine(message.lora_path, self._deployment.allowed_paths, ADAPTER_FILES)
            work = partial(load, message.lora_name or message.lora_id, folder)
            adapter = await executors.run(executors.MODEL, work)
            path, pinned = message.lora_path, message.pinned
            self._adapters.add(
                Slot(lora_id=message.lora_id, path=path, pinned=pinned, adapter=adapter)
            )
        except InputError as error:
            problem = str(error)
        return pb.LoadLoRAAdapterResponse(
            success=not problem, message=problem, loaded_lora_ids=self._ids()
        )

    async def unload(self, message: pb.UnloadLoRAAdapterRequest) -> pb.UnloadLoRAAdapterResponse:
        problem, label = "", message.lora_id or message.lora_name
        if (slot := self._adapters.find(label)) is None:
            problem = f"no adapter {quote(label)} is loaded"
        elif message.lora_name not in ("", slot.adapter.name):
            problem = f"lora_name: the adapter {quote(label)} is called {quote(slot.adapter.name)}"
        else:
            self._adapters.remove(slot.lora_id)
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
