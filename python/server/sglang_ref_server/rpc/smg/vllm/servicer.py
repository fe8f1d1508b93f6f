"""Every RPC of the service."""

import contextlib
import uuid
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any

from sglang_scheduler.proto import vllm as stubs
from sglang_scheduler.proto.sglang import common_pb2 as common  # vLLM's copy has the same bytes.
from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....front_end import reports
from ....front_end.ignored import IgnoredFields
from ....front_end.version import version
from ....worker import limits
from ....worker.errors import CallError, ErrorKind, invalid
from ....worker.generation.framing import Reply
from ....worker.generation.params import Decode, GenerateParams, Prefill
from ....worker.worker import Worker
from ...caller import Caller
from ...service import Ports, Service, streaming, streaming_with_caller, unary, unary_with_caller
from ...vllm_fields.transfer import TransferCodec
from ..shared import profiling
from ..shared.call_info import call_info
from ..shared.kv_events import KvEvents, Labels
from ..shared.serialiser import Serialiser
from ..shared.tokenizer_archive import TokenizerArchive
from .dialects import DEFAULT, EXACT, Dialect
from .disaggregation import read_params, write_params
from .requests import decode_embed, decode_generate
from .responses import encode

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# vLLM calls its device's memory "GPU" on a CPU too.
_PLACE: dict[str, Any] = {
    "tier": common.KV_CACHE_TIER_DEVICE,
    "medium": "GPU",
    "group_idx": 0,
    "locality": common.KV_CACHE_LOCALITY_LOCAL,
}
_KV_LABELS = Labels(
    common.KvBlocksStored(kv_cache_spec_kind="full_attention", **_PLACE),
    common.KvBlocksRemoved(**_PLACE),
)


def services(worker: Worker, ports: Ports) -> list[Service]:
    dialect = EXACT if worker.deployment.config.exact_quirks else DEFAULT
    rpcs, archive = _Rpcs(worker, ports, dialect), TokenizerArchive(worker.deployment)
    subscribe = KvEvents(worker, resumes=False, labels=_KV_LABELS).subscribe
    methods = {
        "Generate": streaming_with_caller(pb.GenerateRequest, rpcs.generate),
        "Embed": unary_with_caller(pb.EmbedRequest, rpcs.embed),
        "Abort": unary(pb.AbortRequest, rpcs.abort),
        "FlushCache": unary(common.FlushCacheRequest, rpcs.flush_cache),
        "HealthCheck": unary(pb.HealthCheckRequest, rpcs.health),
        "GetModelInfo": unary(pb.GetModelInfoRequest, rpcs.model),
        "GetServerInfo": unary(pb.GetServerInfoRequest, rpcs.server),
        "GetLoads": unary(pb.GetLoadsRequest, rpcs.loads),
        "GetTokenizer": streaming(common.GetTokenizerRequest, archive.send),
        "StartProfile": unary(common.StartProfileRequest, rpcs.start_profile),
        "StopProfile": unary(common.StopProfileRequest, rpcs.stop_profile),
        "SubscribeKvEvents": streaming(
            common.SubscribeKvEventsRequest, subscribe, headers_first=True
        ),
    }
    name = "vllm.grpc.engine.VllmEngine"
    return [Service(name, methods, stubs, has_reflection_v1=dialect.has_additions)]


class _Rpcs:
    def __init__(self, worker: Worker, ports: Ports, dialect: Dialect) -> None:
        self._worker, self._deployment = worker, worker.deployment
        self._dialect = dialect
        self._ignored = IgnoredFields()
        self._transfers = TransferCodec(
            self._deployment.config, ports.bootstrap, self._ignored.note
        )
        # No host has this boot id and device, so no gateway sends tensors in shared memory.
        self._shm_namespace_id = f"{uuid.uuid4()}:0"

    async def generate(
        self, message: pb.GenerateRequest, caller: Caller
    ) -> AsyncGenerator[list[bytes], None]:
        transfer: Prefill | Decode | None = None

        def translate() -> GenerateParams:
            nonlocal transfer
            transfer = self._transfers.decode(*read_params(message))
            return decode_generate(message, transfer, self._dialect.semantics, self._ignored)

        def respond(reply: Reply) -> pb.GenerateResponse:
            response = encode(reply, self._deployment.metadata, message.sampling_params)
            complete = response.complete
            if isinstance(transfer, Prefill) and complete.finish_reason in ("stop", "length"):
                write_params(complete, self._transfers.directions(transfer))
            return response

        caller.gets_versions = self._dialect.has_additions
        info, serialise = call_info("Generate", message, caller), Serialiser(respond).serialise
        replies = self._worker.generate(
            caller, info, translate, self._dialect.stream, takes_streaks=True
        )
        async with contextlib.aclosing(replies):
            async for reply in replies:
                yield serialise(reply)

    async def embed(self, message: pb.EmbedRequest, caller: Caller) -> pb.EmbedResponse:
        caller.gets_versions = self._dialect.has_additions
        info = call_info("Embed", message, caller)
        translate = partial(decode_embed, message, self._dialect.semantics)
        found = await self._worker.embed(caller, info, translate)
        return pb.EmbedResponse(
            embedding=found.vector,
            embedding_dim=len(found.vector),
            prompt_tokens=found.prompt_tokens,
        )

    async def abort(self, message: pb.AbortRequest) -> pb.AbortResponse:
        await self._worker.abort_each(message.request_ids, self._dialect.semantics)
        return pb.AbortResponse()

    async def flush_cache(self, message: common.FlushCacheRequest) -> common.FlushCacheResponse:
        if await self._worker.flush_cache(message.timeout_s):
            return common.FlushCacheResponse(success=True, message="the cache is empty")
        if message.timeout_s:
            raise CallError(ErrorKind.TIMED_OUT, "timeout_s: requests are in progress")
        return common.FlushCacheResponse(success=False, message="requests are in progress")

    async def start_profile(self, message: common.StartProfileRequest) -> common.ProfileResponse:
        if options := message.ListFields():
            raise invalid(options[0][0].name, "vLLM's profiler takes no options")
        return _successful(await profiling.start(self._worker, message))

    async def stop_profile(self, message: common.StopProfileRequest) -> common.ProfileResponse:
        return _successful(await profiling.stop(self._worker, message))

    async def health(self, _: pb.HealthCheckRequest) -> pb.HealthCheckResponse:
        reason = await self._worker.unhealthy_reason()
        return pb.HealthCheckResponse(healthy=not reason, message=reason or "Health")

    async def model(self, _: pb.GetModelInfoRequest) -> pb.GetModelInfoResponse:
        reply = pb.GetModelInfoResponse(**reports.model(self._deployment, self._dialect.no_token))
        reply.max_context_length = reply.max_req_input_len = self._deployment.max_length
        return reply

    async def server(self, _: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
        deployment, config = self._deployment, self._deployment.config
        reply = pb.GetServerInfoResponse(
            kv_connector="NixlConnector" if config.is_disaggregated else "",
            kv_role=_KV_ROLES.get(config.disaggregation_mode, ""),
            kv_engine_id=self._transfers.engine_id,
            data_parallel_size=1,
            shm_namespace_id=self._shm_namespace_id,
            multimodal_encoder_dtype=deployment.backend["dtype"],
            kv_cache_dtype="auto",
            block_size=deployment.capacity.page_size,
            model_dtype=f"torch.{deployment.backend['dtype']}",
            max_num_seqs=config.max_running_requests,
            constrained_decoding_start="first_token",
        )
        if deployment.capabilities.images is not None:
            reply.mm_processor, reply.mm_processor_source = "inprocess", "default"
            reply.mm_media_ref_schemes = "http,https,data" if config.allow_remote_media else "data"
            reply.mm_item_limits = f"image={limits.IMAGES}"
        return reply

    async def loads(self, _: pb.GetLoadsRequest) -> pb.GetLoadsResponse:
        load = pb.SchedulerLoad(**reports.load(self._worker.load()))
        load.utilization = load.token_usage
        return pb.GetLoadsResponse(
            timestamp=reports.now(), version=version(), dp_rank_count=1, loads=[load]
        )


def _successful(reply: common.ProfileResponse) -> common.ProfileResponse:
    """vLLM reports a profiler's failure as a status."""
    if not reply.success:
        raise CallError(ErrorKind.INTERNAL, reply.message)
    return reply
