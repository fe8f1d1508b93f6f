"""The RPCs that make the engine work, and the table of all of them."""

import contextlib
import logging
import time
from collections.abc import AsyncGenerator
from importlib import resources

from sglang_scheduler.proto import sglang as stubs
from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ...deployment import Deployment
from .. import checks
from ..errors import quote
from ..service import Service, streaming, unary
from ..tokenizer_archive import TokenizerArchive
from ..worker import Worker
from .information import Information
from .requests import decode_generate
from .responses import ResponseEncoder

_log = logging.getLogger(__name__)


def service(worker: Worker, deployment: Deployment, port: int) -> Service:
    work = _Work(worker, deployment)
    information = Information(worker, deployment, port)
    archive = TokenizerArchive(deployment.tokenizer_folder)
    methods = {
        "Generate": streaming(pb.GenerateRequest, work.generate),
        "Abort": unary(pb.AbortRequest, work.abort),
        "FlushCache": unary(common.FlushCacheRequest, work.flush_cache),
        "HealthCheck": unary(pb.HealthCheckRequest, information.health),
        "GetModelInfo": unary(pb.GetModelInfoRequest, information.model),
        "GetServerInfo": unary(pb.GetServerInfoRequest, information.server),
        "GetLoads": unary(pb.GetLoadsRequest, information.loads),
        "GetTokenizer": streaming(common.GetTokenizerRequest, archive.send),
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
        started = time.perf_counter()
        request = decode_generate(message, self._deployment, self._worker.new_seed)
        encoder = ResponseEncoder(request)
        async with contextlib.aclosing(self._worker.run(request)) as updates:
            async for update in updates:
                for response in encoder.encode(update):
                    yield response
        _log.log(
            logging.INFO if message.log_metrics else logging.DEBUG,
            "finished %s: %d prompt tokens, %d output tokens, %.3f s",
            quote(request.request_id),
            len(request.prompt),
            encoder.output_tokens,
            time.perf_counter() - started,
        )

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
