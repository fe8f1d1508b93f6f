"""Every RPC of the service."""

import contextlib
from collections.abc import AsyncGenerator
from functools import partial

from grpc import StatusCode

from sglang_scheduler.proto import vllm as stubs
from sglang_scheduler.proto.sglang import common_pb2 as common  # The same bytes as vLLM's copy.
from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....worker import checks, limits
from ....worker.errors import CallError, invalid
from ....worker.scripting import CallInfo
from ....worker.worker import Site
from ...service import Service, streaming, unary
from ..shared import reports
from ..shared.kv_events import KvEvents
from ..shared.profiling import Profiling
from ..shared.tokenizer_archive import TokenizerArchive
from .disaggregation import Transfers
from .requests import decode_embed, decode_generate
from .responses import STREAM, encode

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def service(site: Site) -> Service:
    own, archive = _Servicer(site), TokenizerArchive(site.deployment.tokenizer_folder)
    subscribe = KvEvents(site.worker, site.deployment, replays=False).subscribe
    methods = {
        "Generate": streaming(pb.GenerateRequest, own.generate),
        "Embed": unary(pb.EmbedRequest, own.embed),
        "Abort": unary(pb.AbortRequest, own.abort),
        "FlushCache": unary(common.FlushCacheRequest, own.flush_cache),
        "HealthCheck": unary(pb.HealthCheckRequest, own.health),
        "GetModelInfo": unary(pb.GetModelInfoRequest, own.model),
        "GetServerInfo": unary(pb.GetServerInfoRequest, own.server),
        "GetLoads": unary(pb.GetLoadsRequest, own.loads),
        "GetTokenizer": streaming(common.GetTokenizerRequest, archive.send),
        "StartProfile": unary(common.StartProfileRequest, own.start_profile),
        "StopProfile": unary(common.StopProfileRequest, own.profiling.stop),
        "SubscribeKvEvents": streaming(common.SubscribeKvEventsRequest, subscribe, greets=True),
    }
    return Service("vllm.grpc.engine.VllmEngine", methods, stubs)


class _Servicer:
    def __init__(self, site: Site) -> None:
        self._site, self._worker, self._deployment = site, site.worker, site.deployment
        self._transfers = Transfers(site)
        self.profiling = Profiling(site.worker, site.deployment)

    async def generate(
        self, message: pb.GenerateRequest
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        directions = pb.GenerateComplete()
        decode = partial(decode_generate, message, self._deployment, self._worker.new_seed)
        run = partial(self._transfers.run, message, directions)
        replies = self._site.stage.replies(CallInfo("Generate", message), decode, run, STREAM)
        async with contextlib.aclosing(replies):
            async for reply in replies:
                response = encode(
                    reply, self._deployment.metadata, message.sampling_params.ignore_eos
                )
                if response.complete.finish_reason in ("stop", "length"):
                    response.complete.MergeFrom(directions)
                yield response

    async def embed(self, message: pb.EmbedRequest) -> pb.EmbedResponse:
        decode = partial(decode_embed, message, self._deployment)
        update = await self._site.stage.pool(CallInfo("Embed", message), decode, self._worker.run)
        (vector,), length = update.vectors, len(update.request.prompt)
        return pb.EmbedResponse(embedding=vector, embedding_dim=len(vector), prompt_tokens=length)

    async def abort(self, message: pb.AbortRequest) -> pb.AbortResponse:
        for request_id in message.request_ids:
            await self._site.abort(request_id)
        return pb.AbortResponse()

    async def flush_cache(self, message: common.FlushCacheRequest) -> common.FlushCacheResponse:
        timeout_s = checks.number("timeout_s", message.timeout_s, 0)
        if await self._worker.flush_cache(timeout_s):
            return common.FlushCacheResponse(success=True, message="the cache is empty")
        if timeout_s:
            raise CallError(StatusCode.DEADLINE_EXCEEDED, "timeout_s: requests are in progress")
        return common.FlushCacheResponse(success=False, message="requests are in progress")

    async def start_profile(self, message: common.StartProfileRequest) -> common.ProfileResponse:
        if options := message.ListFields():
            raise invalid(options[0][0].name, "vLLM's profiler takes no options")
        return await self.profiling.start(message)

    async def health(self, _: pb.HealthCheckRequest) -> pb.HealthCheckResponse:
        unhealthy_reason = await self._site.unhealthy_reason()
        return pb.HealthCheckResponse(
            healthy=not unhealthy_reason, message=unhealthy_reason or "Health"
        )

    async def model(self, _: pb.GetModelInfoRequest) -> pb.GetModelInfoResponse:
        reply = pb.GetModelInfoResponse(**reports.model(self._deployment))
        reply.max_context_length = reply.max_req_input_len = self._deployment.max_length
        return reply

    async def server(self, _: pb.GetServerInfoRequest) -> pb.GetServerInfoResponse:
        deployment, config = self._deployment, self._deployment.config
        reply = pb.GetServerInfoResponse(
            kv_connector="NixlConnector" if config.is_disaggregated else "",
            kv_role=_KV_ROLES.get(config.disaggregation_mode, ""),
            kv_engine_id=self._transfers.engine_id,
            data_parallel_size=1,
            kv_cache_dtype="auto",
            block_size=deployment.capacity.page_size,
            model_dtype=f"torch.{deployment.backend['dtype']}",
            max_num_seqs=config.max_running_requests,
            constrained_decoding_start="first_token",
        )
        if deployment.capabilities.encode_images is not None:
            reply.mm_processor, reply.mm_processor_source = "inprocess", "default"
            reply.mm_media_ref_schemes = "http,https,data" if config.allow_remote_media else "data"
            reply.mm_item_limits = f"image={limits.IMAGES}"
        return reply

    async def loads(self, _: pb.GetLoadsRequest) -> pb.GetLoadsResponse:
        load = pb.SchedulerLoad(**reports.load(self._site))
        return pb.GetLoadsResponse(
            timestamp=reports.now(), version=reports.version(), dp_rank_count=1, loads=[load]
        )
