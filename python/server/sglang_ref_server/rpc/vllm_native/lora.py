"""The three LoRA RPCs."""

import itertools

from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from ...worker import checks, limits
from ...worker.adapters import Slot
from ...worker.errors import CallError, ErrorKind, Infeasible, invalid, quote
from ...worker.worker import Worker
from .dialects import Dialect


class LoraRpcs:
    """Gives each loaded adapter a number that it keeps. It belongs to the event loop."""

    def __init__(self, worker: Worker, dialect: Dialect) -> None:
        self._loader, self._adapters = worker.adapter_loader, worker.adapters
        self._numbers: dict[str, int] = {}
        self._counter = itertools.count(1)
        config, self._why_off = worker.deployment.config, ""
        if worker.deployment.capabilities.load_adapter is None:
            self._why_off = "only real causal models take adapters"
        elif dialect.lora_needs_flag and not (config.lora_paths or config.allowed_path):
            self._why_off = "adapters need --lora-paths or --allowed-path"

    @property
    def is_on(self) -> bool:
        return not self._why_off

    def find(self, name: str) -> Slot:
        self._need_lora("lora_name")
        if (slot := self._adapters.find(checks.name("lora_name", name))) is None:
            raise CallError(ErrorKind.NOT_FOUND, f"lora_name: no adapter {quote(name)} is loaded")
        return slot

    async def load(self, message: pb.LoadLoraRequest) -> pb.LoadLoraResponse:
        self._need_lora("LoadLora")
        name, path = checks.name("lora_name", message.lora_name), message.source_path
        checks.count("source_path", len(path), limits.PATH_CHARS, "characters")
        if self._adapters.find(name):
            raise CallError(ErrorKind.ALREADY_EXISTS, f"lora_name: {quote(name)} is loaded already")
        try:
            await self._loader.from_folder(lora_id=name, name=name, path=path, pinned=True)
        except Infeasible as error:
            raise invalid("source_path", error.message) from None
        self._numbers.pop(name, None)
        return pb.LoadLoraResponse(adapter=self._encode(self.find(name)))

    async def unload(self, message: pb.UnloadLoraRequest) -> pb.UnloadLoraResponse:
        adapter = self._encode(slot := self.find(message.lora_name))
        self._loader.unload(lora_id=slot.lora_id)
        del self._numbers[slot.lora_id]
        return pb.UnloadLoraResponse(adapter=adapter)

    async def describe(self, _: pb.ListLorasRequest) -> pb.ListLorasResponse:
        self._need_lora("ListLoras")
        return pb.ListLorasResponse(adapters=map(self._encode, self._adapters))

    def _need_lora(self, subject: str) -> None:
        if self._why_off:
            raise CallError(ErrorKind.WRONG_STATE, f"{subject}: {self._why_off}")

    def _encode(self, slot: Slot) -> pb.LoraAdapter:
        if slot.lora_id not in self._numbers:
            self._numbers[slot.lora_id] = next(self._counter)
        number = self._numbers[slot.lora_id]
        return pb.LoraAdapter(lora_id=number, lora_name=slot.adapter.name, source_path=slot.path)
