"""The RPCs that describe the server and its model."""

import uuid

from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from ...front_end.version import version
from ...worker.worker import Worker
from .lora import LoraRpcs

_PROTO_VERSION = "0.7.0"  # This is the release of vLLM's schema that ours was checked against.


class InformationRpcs:
    def __init__(self, worker: Worker, lora: LoraRpcs) -> None:
        self._worker, self._deployment, self._has_lora = worker, worker.deployment, lora.is_on
        self._instance_id = uuid.uuid4().hex

    async def server(self, _: pb.GetServerInfoRequest) -> pb.ServerInfo:
        deployment, limits = self._deployment, self._worker.load().engine.limits
        return pb.ServerInfo(
            engine_version=version(),
            api_version="vllm",
            proto_version=_PROTO_VERSION,
            instance_id=self._instance_id,
            parallelism=pb.ParallelismInfo(
                tensor_parallel_size=1,
                pipeline_parallel_size=1,
                data_parallel_size=1,
                data_parallel_size_local=1,
                decode_context_parallel_size=1,
                world_size=1,
            ),
            max_model_len=deployment.max_length,
            kv_block_size=deployment.capacity.page_size,
            effective_attention_block_size=deployment.capacity.page_size,
            total_kv_blocks=deployment.capacity.page_count,
            max_running_requests=limits.max_running,
            max_batched_tokens=limits.prefill_tokens_per_step,
            max_loras=self._worker.adapters.slot_count * self._has_lora,
            rl_capabilities=pb.RlCapabilities(sleep_mode_enabled=deployment.config.enable_admin),
        )

    async def model(self, _: pb.GetModelInfoRequest) -> pb.ModelInfo:
        deployment, config = self._deployment, self._deployment.config
        return pb.ModelInfo(
            model_id=deployment.tokenizer_path or config.model_name,  # Gateways load it from here.
            served_model_name=deployment.served_model_name,
            supports_text_input=bool(deployment.tokenizer) and not config.skip_tokenizer_init,
            supports_token_ids_input=True,
            supports_lora=self._has_lora,
            supports_multimodal=deployment.capabilities.images is not None,
        )

    async def kv_event_sources(
        self, _: pb.GetKvEventSourcesRequest
    ) -> pb.GetKvEventSourcesResponse:
        """The sources are ZeroMQ sockets, and this server has none."""
        return pb.GetKvEventSourcesResponse()
