"""The RPCs that only report."""

import json
import uuid

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...front_end.text import detokenize
from ...front_end.version import version
from ...worker.worker import Worker
from ..service import Ports


class InformationRpcs:
    def __init__(self, worker: Worker, ports: Ports) -> None:
        self._worker, self._deployment, self._ports = worker, worker.deployment, ports
        self._instance_id = str(uuid.uuid4())

    async def health(self, _: pb.HealthCheckRequest) -> pb.HealthCheckResponse:
        return pb.HealthCheckResponse(healthy=not await self._worker.unhealthy_reason())

    async def model(self, _: pb.GetModelInfoRequest) -> pb.GetModelInfoResponse:
        deployment = self._deployment
        return pb.GetModelInfoResponse(
            model_path=deployment.config.model_name,
            served_model_name=deployment.served_model_name,
            tokenizer_path=deployment.tokenizer_path,
            is_generation=deployment.capabilities.generates,
            weight_version=self._worker.engine.load.weight_version,
            load_format="auto",
            model_type=deployment.metadata.model_type,
            architectures=deployment.metadata.architectures,
        )

    async def server(self, _: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
        deployment, config, report = self._deployment, self._deployment.config, self._worker.load()
        scheduling = report.engine.limits
        state = {
            "last_gen_throughput": report.tokens_per_s,
            "memory_usage": {"token_capacity": deployment.capacity.tokens},
            "effective_max_running_requests_per_dp": scheduling.max_running,
        }
        topology = pb.DeploymentInfo(
            disaggregation_bootstrap_port=self._ports.bootstrap,
            nnodes=1,
            dp_size=1,
            dp_rank=0,
            dcp_size=1,
            page_size=deployment.capacity.page_size,
            max_running_requests=scheduling.max_running,
            max_prefill_tokens=scheduling.prefill_tokens_per_step,
            speculative_algorithm=config.speculative_algorithm,
            node_listeners=[pb.NodeRustListener(grpc_port=self._ports.main)],
        )
        return pb.GetServerInfoResponse(
            model_path=config.model_name,
            served_model_name=deployment.served_model_name,
            tokenizer_path=deployment.tokenizer_path,
            max_context_length=deployment.context_length,
            max_total_num_tokens=deployment.capacity.tokens,
            version=version(),
            internal_states=[json.dumps(state)],
            host=config.host,
            port=self._ports.main,
            incremental_streaming_output=config.incremental_streaming_output,
            disaggregation_mode=config.disaggregation_mode,
            deployment_info=topology,
            skip_tokenizer_init=config.skip_tokenizer_init,
            instance_id=self._instance_id,
        )

    async def models(self, _: pb.ListModelsRequest) -> pb.ListModelsResponse:
        name, length = self._deployment.served_model_name, self._deployment.context_length
        reply = pb.ListModelsResponse(
            models=[pb.ModelCard(id=name, root=name, max_model_len=length)]
        )
        for slot in self._worker.adapters:
            reply.models.add(
                id=slot.adapter.name, root=slot.path, parent=name, max_model_len=length
            )
        return reply

    async def detokenize(self, message: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        """An id that the tokenizer lacks adds no text."""
        (text,) = await detokenize(self._deployment, "tokens", [message.tokens], id_limit=2**32)
        return pb.DetokenizeResponse(text=text)
