"""The RPCs that only report."""

import asyncio
import contextlib
import dataclasses
import json
import time
from typing import Any, NoReturn

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....engine.load import Suspension
from ....front_end.version import version
from ....worker import checks
from ....worker.errors import CallError, ErrorKind
from ....worker.timeouts import within
from ....worker.worker import Worker
from ...service import Ports
from ..shared import reports
from .custom_params import KEYS
from .dialects import Dialect

_SECTIONS = ("core", "memory", "spec", "lora", "disagg", "queues", "all")
_GIGABYTE = 1 << 30  # SGLang counts in these.
_PLACEHOLDERS = {"vocab_size": 128256, "pad_token_id": 0, "bos_token_id": 1}
_DEFAULT_LABELS = ("LABEL_0", "LABEL_1")  # transformers gives these to a config that has none.


class InformationRpcs:
    def __init__(self, worker: Worker, ports: Ports, dialect: Dialect) -> None:
        self._worker, self._deployment = worker, worker.deployment
        self._ports, self._dialect = ports, dialect
        longest = dialect.semantics.longest_prompt(worker.deployment)
        self._input_limit = longest + dialect.has_placeholders
        named_by = worker.deployment if dialect.names_model else worker.deployment.config
        self._model_name = named_by.served_model_name
        interval = dialect.load_interval_steps
        self._load_report = worker.sample_load(interval) if interval else worker.load

    async def health(self, message: Any) -> pb.HealthCheckResponse:
        if self._dialect.health_needs_prompt and not message.tokenized.input_ids:
            return pb.HealthCheckResponse(healthy=False, message="tokenized: a prompt is required")
        reason = await self._worker.unhealthy_reason()
        return pb.HealthCheckResponse(healthy=not reason, message=reason or "healthy")

    async def model(self, _: pb.GetModelInfoRequest) -> pb.GetModelInfoResponse:
        deployment, labels = self._deployment, self._deployment.capabilities.labels
        facts = reports.model(deployment)
        if self._dialect.has_placeholders:
            facts |= _PLACEHOLDERS | {"eos_token_ids": (), "supports_vision": False}
            facts["max_context_length"] = deployment.capacity.tokens
            labels = labels or _DEFAULT_LABELS
        facts["served_model_name"] = self._model_name
        for name in self._dialect.model_info_lacks or ():
            del facts[name]
        return pb.GetModelInfoResponse(
            **facts,
            id2label_json=json.dumps(dict(enumerate(labels))) if labels else "",
            num_labels=len(labels),
            weight_version=self._worker.engine.load.weight_version,
            max_req_input_len=self._input_limit,
        )

    async def server(self, _: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
        deployment, report = self._deployment, self._worker.load()
        reply = pb.GetServerInfoResponse(
            active_requests=report.open_requests + report.delayed,
            is_paused=Suspension.PAUSED in report.engine.suspensions,
            last_receive_timestamp=self._worker.engine.last_output_at,
            uptime_seconds=time.time() - deployment.started_at,
            sglang_version=version(),
            server_type="grpc",
            max_total_num_tokens=deployment.capacity.tokens,
        )
        reply.start_time.FromNanoseconds(int(deployment.started_at * 1e9))
        reply.server_args.update(
            json.loads(json.dumps(dataclasses.asdict(deployment.config)))  # Tuples become lists.
            | dict(deployment.backend)
            | {
                "port": self._ports.main,
                "tokenizer_path": deployment.tokenizer_path,
                "served_model_name": self._model_name,
                "weight_version": report.engine.weight_version,
                "context_length": deployment.context_length,
                "max_total_tokens": deployment.capacity.tokens,
                "disaggregation_bootstrap_port": self._ports.bootstrap,
                "tp_size": 1,
                "dp_size": 1,
            }
        )
        del reply.server_args["api_key"]
        reply.scheduler_info.update(
            {
                "status": "draining" if self._worker.stopping.is_set() else "ready",
                "max_total_num_tokens": deployment.capacity.tokens,
                "max_req_input_len": self._input_limit,
                "steps": report.engine.steps,
                "computed_tokens": report.engine.computed_tokens,
            }
        )
        if self._dialect.has_extensions:
            sees = bool(deployment.capabilities.images)
            reply.scheduler_info["extensions"] = [*KEYS, *["image_data"] * sees]
        return reply

    async def loads(self, message: pb.GetLoadsRequest) -> pb.GetLoadsResponse:
        for section in message.include:
            checks.one_of("include", section, _SECTIONS)
        everything = not message.include or "all" in message.include
        reply = pb.GetLoadsResponse(timestamp=reports.now(), version=version())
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

    async def unanswered_loads(self, _: pb.GetLoadsRequest) -> NoReturn:
        with contextlib.suppress(asyncio.TimeoutError):
            await within(self._dialect.loads_time_out_s, self._worker.hang())
        raise CallError(ErrorKind.TIMED_OUT, "the scheduler did not answer in time")

    def _load(self, sections: set[str]) -> pb.SchedulerLoad:
        report, adapters = self._load_report(), self._worker.adapters
        load, capacity = report.engine, report.capacity
        memory = pb.MemoryMetrics(
            weight_gb=capacity.weight_bytes / _GIGABYTE,
            kv_cache_gb=capacity.tokens * capacity.token_bytes / _GIGABYTE,
            graph_gb=capacity.graph_bytes / _GIGABYTE,
            token_capacity=capacity.tokens,
        )
        queues = pb.QueueMetrics(
            waiting=load.waiting - load.retracted - load.parked,
            grammar=report.preparing,
            retracted=load.retracted,
            paused=load.parked + load.running * bool(load.suspensions),
        )
        lora = pb.LoRAMetrics(
            slots_used=len(adapters),
            slots_total=adapters.slot_count,
            utilization=len(adapters) / adapters.slot_count,
        )
        # Without a folder to load from, there will never be more than those given at start.
        adapts = self._deployment.capabilities.load_adapter and (
            adapters or self._deployment.allowed_paths
        )
        speculative = pb.SpeculativeMetrics(
            accept_length=1 + load.accepted_tokens / max(load.verifications, 1),
            accept_rate=load.accepted_tokens / max(load.drafted_tokens, 1),
        )
        speculates = self._deployment.config.speculative_algorithm is not None
        return pb.SchedulerLoad(
            **reports.load(report),
            memory=memory if "memory" in sections else None,
            speculative=speculative if speculates and "spec" in sections else None,
            lora=lora if adapts and "lora" in sections else None,
            queues=queues if "queues" in sections else None,
            disaggregation=self._transfers() if "disagg" in sections else None,
        )

    def _transfers(self) -> pb.DisaggregationMetrics | None:
        config = self._deployment.config
        if not config.is_disaggregated:
            is_shown = self._dialect.always_reports_transfers
            return pb.DisaggregationMetrics(mode="null") if is_shown else None
        report = self._worker.disaggregation.report()
        retracted = self._worker.engine.load.retracted
        return pb.DisaggregationMetrics(
            mode=config.disaggregation_mode,
            prefill_prealloc_queue_reqs=report.unclaimed_rooms,
            prefill_inflight_queue_reqs=report.claimed_rooms,
            decode_prealloc_queue_reqs=report.waiting_fetches,
            decode_transfer_queue_reqs=report.running_fetches,
            decode_retracted_queue_reqs=retracted * (config.disaggregation_mode == "decode"),
            kv_transfer_speed_gb_s=report.last_bytes_per_s / _GIGABYTE,
            kv_transfer_latency_ms=report.last_seconds * 1000,
        )
