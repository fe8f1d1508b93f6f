"""The RPCs that only report."""

import dataclasses
import json
import time
from datetime import datetime, timezone
from importlib import metadata

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ...deployment import Deployment
from ..errors import invalid, quote
from ..worker import Worker
from .custom_params import KEYS

_SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")
_GIGABYTE = 1 << 30  # SGLang's.
_NO_TOKEN = -1


class Information:
    def __init__(self, worker: Worker, deployment: Deployment, port: int) -> None:
        self._worker = worker
        self._deployment = deployment
        self._port = port
        try:
            self._version = metadata.version("sglang-scheduler")
        except metadata.PackageNotFoundError:  # Run from a source tree.
            self._version = "unknown"

    async def health(self, _: pb.HealthCheckRequest) -> pb.HealthCheckResponse:
        complaint = await self._worker.complaint()
        return pb.HealthCheckResponse(healthy=not complaint, message=complaint or "healthy")

    async def model(self, _: pb.GetModelInfoRequest) -> pb.GetModelInfoResponse:
        deployment, card = self._deployment, self._deployment.card
        defaults, features = card.default_sampling, deployment.features
        return pb.GetModelInfoResponse(
            model_path=deployment.config.model_path,
            tokenizer_path=deployment.tokenizer_path,
            is_generation=features.generates,
            supports_vision=features.encode_images is not None,
            id2label_json=json.dumps(dict(enumerate(features.labels))) if features.labels else "",
            num_labels=len(features.labels),
            weight_version="default",
            served_model_name=deployment.served_model_name,
            max_context_length=deployment.context_length,
            max_req_input_len=deployment.max_prompt_length,
            vocab_size=card.vocab_size,
            model_type=card.model_type,
            architectures=card.architectures,
            eos_token_ids=card.eos_token_ids,
            pad_token_id=_NO_TOKEN if card.pad_token_id is None else card.pad_token_id,
            bos_token_id=_NO_TOKEN if card.bos_token_id is None else card.bos_token_id,
            default_sampling_params_json=json.dumps(defaults) if defaults else "",
        )

    async def server(self, _: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
        deployment = self._deployment
        reply = pb.GetServerInfoResponse(
            active_requests=self._worker.open_requests,
            last_receive_timestamp=self._worker.last_output_at,
            uptime_seconds=time.time() - deployment.started_at,
            sglang_version=self._version,
            server_type="grpc",
            max_total_num_tokens=deployment.capacity.tokens,
        )
        reply.start_time.FromNanoseconds(int(deployment.started_at * 1e9))
        reply.server_args.update(
            json.loads(json.dumps(dataclasses.asdict(deployment.config)))  # Tuples to lists.
            | dict(deployment.backend)
            | {
                "port": self._port,
                "tokenizer_path": deployment.tokenizer_path,
                "served_model_name": deployment.served_model_name,
                "context_length": deployment.context_length,
                "max_total_tokens": deployment.capacity.tokens,
                "tp_size": 1,
                "dp_size": 1,
            }
        )
        reply.scheduler_info.update(
            {
                "status": "draining" if self._worker.stopping.is_set() else "ready",
                "max_total_num_tokens": deployment.capacity.tokens,
                "max_req_input_len": deployment.max_prompt_length,
                "extensions": [*KEYS, *["image_data"] * bool(deployment.features.encode_images)],
                "steps": self._worker.engine.load.steps,
            }
        )
        return reply

    async def loads(self, message: pb.GetLoadsRequest) -> pb.GetLoadsResponse:
        for section in message.include:
            if section not in _SECTIONS:
                raise invalid("include", f"{quote(section)} is not one of {', '.join(_SECTIONS)}")
        everything = not message.include or "all" in message.include
        now = datetime.now(timezone.utc).isoformat()
        reply = pb.GetLoadsResponse(timestamp=now, version=self._version)
        if message.dp_rank != 0:
            return reply
        load = self._load(set(_SECTIONS if everything else message.include))
        reply.dp_rank_count = 1
        reply.loads.append(load)
        reply.aggregate.CopyFrom(
            pb.AggregateMetrics(
                total_running_reqs=load.num_running_reqs,
                total_waiting_reqs=load.num_waiting_reqs,
                total_reqs=load.num_total_reqs,
                avg_token_usage=load.token_usage,
                avg_throughput=load.gen_throughput,
                avg_utilization=load.utilization,
            )
        )
        return reply

    def _load(self, sections: set[str]) -> pb.SchedulerLoad:
        engine, capacity = self._worker.engine, self._deployment.capacity
        load, most_running = engine.load, self._deployment.config.max_running_requests
        usage = load.used_tokens / capacity.tokens
        memory = pb.MemoryMetrics(
            weight_gb=capacity.weight_bytes / _GIGABYTE,
            kv_cache_gb=capacity.kv_bytes / _GIGABYTE,
            graph_gb=capacity.graph_bytes / _GIGABYTE,
            token_capacity=capacity.tokens,
        )
        completing, adapters = self._worker.completing_requests, self._deployment.adapters
        queues = pb.QueueMetrics(
            waiting=load.waiting - load.retracted, grammar=completing, retracted=load.retracted
        )
        lora = pb.LoRAMetrics(
            slots_used=len(adapters),
            slots_total=adapters.slot_count,
            utilization=len(adapters) / adapters.slot_count,
        )
        # Without a folder to load from, there will never be more than those given at start.
        adapts = self._deployment.features.load_adapter and (
            adapters or self._deployment.allowed_paths
        )
        speculative = pb.SpeculativeMetrics(
            accept_length=1 + load.accepted_tokens / max(load.verifications, 1),
            accept_rate=load.accepted_tokens / max(load.drafted_tokens, 1),
        )
        speculates = self._deployment.config.speculative_algorithm is not None
        return pb.SchedulerLoad(
            num_running_reqs=load.running,
            num_waiting_reqs=load.waiting + completing,
            num_total_reqs=load.running + load.waiting + completing,
            num_used_tokens=load.used_tokens,
            max_total_num_tokens=capacity.tokens,
            token_usage=usage,
            gen_throughput=engine.tokens_per_s,
            cache_hit_rate=load.cache_hit_rate,
            utilization=max(usage, load.running / most_running),
            max_running_requests=most_running,
            num_waiting_uncached_tokens=load.waiting_tokens,
            memory=memory if "memory" in sections else None,
            speculative=speculative if speculates and "spec" in sections else None,
            lora=lora if adapts and "lora" in sections else None,
            queues=queues if "queues" in sections else None,
        )
