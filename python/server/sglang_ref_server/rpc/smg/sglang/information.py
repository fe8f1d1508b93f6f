"""The RPCs that only report."""

import asyncio
import contextlib
import json
import time
from typing import Any, NoReturn

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....engine.load import Suspension
from ....front_end import reports
from ....front_end.version import version
from ....worker.errors import CallError, ErrorKind
from ....worker.timeouts import within
from ....worker.worker import Worker
from ...service import Ports
from .custom_params import EXPERTS_KEY, KEYS
from .dialects import Dialect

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
            active_requests=report.active_requests,
            is_paused=Suspension.PAUSED in report.engine.suspensions,
            last_receive_timestamp=self._worker.engine.last_output_at,
            uptime_seconds=time.time() - deployment.started_at,
            sglang_version=version(),
            server_type="grpc",
            max_total_num_tokens=deployment.capacity.tokens,
        )
        reply.start_time.FromNanoseconds(int(deployment.started_at * 1e9))
        reply.server_args.update(reports.server_args(self._worker, self._ports))
        reply.server_args["served_model_name"] = self._model_name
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
            experts = [EXPERTS_KEY] if deployment.capabilities.routing else []
            reply.scheduler_info["extensions"] = [*KEYS, *["image_data"] * sees, *experts]
        return reply

    async def loads(self, message: pb.GetLoadsRequest) -> pb.GetLoadsResponse:
        report = self._load_report()
        sections = reports.load_sections(self._worker, report, message.include)
        if not (self._deployment.config.is_disaggregated or self._dialect.always_reports_transfers):
            sections.pop("disaggregation", None)
        reply = pb.GetLoadsResponse(timestamp=reports.now(), version=version())
        if message.dp_rank != 0:
            return reply
        facts = reports.load(report)
        facts.update(sections)
        load = pb.SchedulerLoad(**facts)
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
