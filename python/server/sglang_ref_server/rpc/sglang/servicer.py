"""The RPCs that make the engine work, and the table of all of them."""

import contextlib
import logging
from collections.abc import AsyncGenerator
from functools import partial
from importlib import resources

from sglang_scheduler.proto import sglang as stubs
from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ...deployment import Deployment
from .. import checks
from ..errors import quote
from ..kv_events import KvEvents
from ..profiling import Profiling
from ..service import Service, streaming, unary
from ..tokenizer_archive import TokenizerArchive
from ..worker import Worker
from .embed import embed
from .information import Information
from .lora import Lora
from .requests import decode_generate
from .responses import ResponseEncoder

_log = logging.getLogger(__name__)


def service(worker: Worker, deployment: Deployment, port: int) -> Service:
    work = _Work(worker, deployment)
    information = Information(worker, deployment, port)
    archive = TokenizerArchive(deployment.tokenizer_folder)
    profiling, lora = Profiling(worker, deployment), Lora(deployment)
    subscribe = KvEvents(worker, deployment).subscribe
    methods = {
        "Generate": streaming(pb.GenerateRequest, work.generate),
        "Embed": unary(pb.EmbedRequest, partial(embed, worker, deployment)),
        "Abort": unary(pb.AbortRequest, work.abort),
        "FlushCache": unary(common.FlushCacheRequest, work.flush_cache),
        "HealthCheck": unary(pb.HealthCheckRequest, information.health),
        "GetModelInfo": unary(pb.GetModelInfoRequest, information.model),
        "GetServerInfo": unary(pb.GetServerInfoRequest, information.server),
        "GetLoads": unary(pb.GetLoadsRequest, information.loads),
        "GetTokenizer": streaming(common.GetTokenizerRequest, archive.send),
        "StartProfile": unary(common.StartProfileRequest, profiling.start),
        "StopProfile": unary(common.StopProfileRequest, profiling.stop),
        "SubscribeKvEvents": streaming(common.SubscribeKvEventsRequest, subscribe, greets=True),
        "LoadLoRAAdapter": unary(pb.LoadLoRAAdapterRequest, lora.load),
        "UnloadLoRAAdapter": unary(pb.UnloadLoRAAdapterRequest, lora.unload),
        "ListLoadedLoRAAdapters": unary(pb.ListLoadedLoRAAdaptersRequest, lora.describe),
    }
    descriptors = (resources.files(stubs) / "descriptors.binpb").read_bytes()
    return Service("sglang.grpc.scheduler.SglangScheduler", methods, descriptors)


class _Work:
    def __init__(self, worker: Worker, deployment: Deployment) -> None:
        self._worker = worker
        self._deployment = deployment

    async def generate(
        self, message: pb.GenerateRequest
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        order = decode_generate(message, self._deployment, self._worker.new_seed)
        encoder = ResponseEncoder(self._deployment.features.hidden_size)
        async with contextlib.aclosing(self._worker.run(order)) as updates:
            async for update in updates:
                for response in encoder.encode(update):
                    yield response

    async def abort(self, message: pb.AbortRequest) -> pb.AbortResponse:
        name = quote(message.request_id)
        if not await self._worker.abort(message.request_id):
            return pb.AbortResponse(success=False, message=f"no request {name} is in progress")
        _log.info("aborted %s, for the reason %s", name, quote(message.reason))
        return pb.AbortResponse(success=True, message=f"aborted {name}")

    async def flush_cache(self, message: common.FlushCacheRequest) -> common.FlushCacheResponse:
        flushed = await self._worker.flush_cache(checks.number("timeout_s", message.timeout_s, 0))
        outcome = "the cache is empty" if flushed else "requests are in progress"
        return common.FlushCacheResponse(success=flushed, message=outcome)
