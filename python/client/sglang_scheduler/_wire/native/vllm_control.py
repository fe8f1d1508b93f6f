"""A trainer's calls to vLLM's own control service."""

from typing import TypeVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from sglang_scheduler._wire import dialects
from sglang_scheduler._wire.control import Control, naming_absence
from sglang_scheduler._wire.rpc import Rpc, unary
from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb
from sglang_scheduler.training import PauseMode

_T = TypeVar("_T")


class VllmControl(Control):
    protocol = dialects.VLLM_NATIVE.name

    def pause(self, mode: PauseMode) -> Rpc[None]:
        request = pb.PauseGenerationRequest(
            mode=pb.PAUSE_MODE_ABORT if mode == "abort" else pb.PAUSE_MODE_KEEP,
            clear_cache=mode == "retract",
        )
        return self._call("PauseGeneration", request, None)

    def resume(self) -> Rpc[None]:
        return self._call("ResumeGeneration", pb.ResumeGenerationRequest(), None)

    def set_version(self, version: str) -> Rpc[str]:
        request = pb.UpdateWeightVersionRequest(weight_version=version)
        return self._call("UpdateWeightVersion", request, version)

    def release_memory(self, weights: bool, kv_cache: bool) -> Rpc[None]:
        if not (weights and kv_cache):
            kept = "kv_cache" if weights else "weights"
            raise self.lacks(f"release_memory with {kept}=False: it releases both parts")
        # At level 1, vLLM keeps a copy of the weights on the host.
        return self._call("Sleep", pb.SleepRequest(level=1, mode=pb.PAUSE_MODE_KEEP), None)

    def resume_memory(self, weights: bool, kv_cache: bool) -> Rpc[None]:
        # No tag means whatever still sleeps.
        tags = [] if weights and kv_cache else ["weights" if weights else "kv_cache"]
        return self._call("WakeUp", pb.WakeUpRequest(tags=tags), None)

    def _call(self, name: str, request: Message, answer: _T) -> Rpc[_T]:
        rpc = unary(f"/{dialects.VLLM_CONTROL_SERVICE}/{name}", request, Empty, lambda _: answer)
        return naming_absence(rpc, self.protocol)
