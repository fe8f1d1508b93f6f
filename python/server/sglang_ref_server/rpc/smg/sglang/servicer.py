"""The RPCs that make the engine work, and the table of all of them."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import cache, partial
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode

from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....worker import checks, limits
from ....worker.errors import CallError, quote
from ....worker.generation.pending import PendingRequest
from ....worker.scripting import CallInfo
from ....worker.worker import Site
from ...service import Handler, Service, as_call_error, streaming, unary
from ..shared.kv_events import KvEvents
from ..shared.profiling import Profiling
from ..shared.tokenizer_archive import TokenizerArchive
from . import disaggregation, failures
from .dialects import DIALECTS, Dialect
from .embed import decode_embed, encode_embed
from .information import Information
from .lora import Lora
from .requests import decode_generate
from .responses import encode
from .translate import Translator

_log = logging.getLogger(__name__)


def service(site: Site) -> Service:
    worker, deployment = site.worker, site.deployment
    dialect = DIALECTS[deployment.config.protocol]
    translator = Translator(dialect)
    work, information = _Work(site, dialect, translator), Information(site, dialect)
    archive = TokenizerArchive(deployment.tokenizer_folder)
    profiling, lora = Profiling(worker, deployment), Lora(deployment)
    subscribe = KvEvents(worker, deployment, replays=dialect.replays_kv_events).subscribe

    async def health(message: Any) -> Message:
        if dialect.health_needs_prompt and not message.tokenized.input_ids:
            return pb.HealthCheckResponse(healthy=False, message="tokenized: a prompt is required")
        return await information.health()

    # Where a handler names no class, it takes the revision's own message.
    calls: dict[str, tuple[type[Message] | None, Callable[[Any], Awaitable[Message]]]] = {
        "Embed": (None, work.embed),
        "HealthCheck": (None, health),
        "Abort": (pb.AbortRequest, work.abort),
        "FlushCache": (common.FlushCacheRequest, work.flush_cache),
        "GetModelInfo": (pb.GetModelInfoRequest, information.model),
        "GetServerInfo": (pb.GetServerInfoRequest, information.server),
        "GetLoads": (pb.GetLoadsRequest, information.loads),
        "StartProfile": (common.StartProfileRequest, profiling.start),
        "StopProfile": (common.StopProfileRequest, profiling.stop),
        "LoadLoRAAdapter": (pb.LoadLoRAAdapterRequest, lora.load),
        "UnloadLoRAAdapter": (pb.UnloadLoRAAdapterRequest, lora.unload),
        "ListLoadedLoRAAdapters": (pb.ListLoadedLoRAAdaptersRequest, lora.describe),
    } | dict.fromkeys(dialect.unimplemented, (None, _unimplemented))
    methods = {
        name: _translated(translator, name, *calls[name]) for name in calls & translator.rpcs.keys()
    }
    methods |= {
        "Generate": streaming(translator.rpcs["Generate"][0], work.generate),
        "GetTokenizer": streaming(common.GetTokenizerRequest, archive.send),
        "SubscribeKvEvents": streaming(common.SubscribeKvEventsRequest, subscribe, greets=True),
    }
    methods = {name: methods[name] for name in translator.rpcs}
    name = "sglang.grpc.scheduler.SglangScheduler"
    return Service(name, methods, translator.stubs, dialect.has_standard_health)


def _translated(
    translator: Translator,
    name: str,
    kind: type[Message] | None,
    handler: Callable[[Any], Awaitable[Message]],
) -> Handler:
    request_type, reply_type = translator.rpcs[name]

    async def serve(message: Message) -> Message:
        reply = await handler(translator.widen(message, kind) if kind else message)
        return translator.narrow(reply, reply_type)

    return unary(request_type, serve)


async def _unimplemented(_: Message) -> Message:
    raise CallError(StatusCode.UNIMPLEMENTED, "Method not implemented!")  # grpcio's own words.


class _Work:
    def __init__(self, site: Site, dialect: Dialect, translator: Translator) -> None:
        self._site, self._dialect, self._translator = site, dialect, translator
        self._worker, self._deployment = site.worker, site.deployment

    async def generate(self, own: Any) -> AsyncGenerator[Message, None]:
        dialect, translator, deployment = self._dialect, self._translator, self._deployment
        reply_type, arrival = translator.rpcs["Generate"][1], CallInfo("Generate", own)
        unfinished = set(range(min(max(own.sampling_params.n, 1), limits.SAMPLES)))
        message = cache(partial(translator.widen, own, pb.GenerateRequest))
        replies = self._site.stage.replies(
            arrival,
            lambda: decode_generate(message(), deployment, dialect, self._worker.new_seed),
            lambda order: disaggregation.run(self._site, message(), order),
            dialect.stream,
        )
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    if reply.output is not None:
                        unfinished.discard(reply.update.index)
                    yield translator.narrow(encode(reply, deployment, dialect), reply_type)
        except Exception as error:
            if not failures.is_in_band(failure := as_call_error(error), dialect):
                raise failures.as_status(failure, dialect) from None
            indexes = sorted(unfinished) if own.stream else [0] * len(unfinished)
            request_id = own.request_id[: limits.NAME_CHARS]
            for response in failures.as_messages(failure, request_id, indexes):
                yield translator.narrow(response, reply_type)

    async def embed(self, own: Any) -> pb.EmbedResponse:
        def decode() -> PendingRequest:
            return decode_embed(self._translator.widen(own, pb.EmbedRequest), self._deployment)

        try:
            arrival = CallInfo("Embed", own)
            return encode_embed(await self._site.stage.pool(arrival, decode, self._worker.run))
        except Exception as error:
            if not failures.is_in_band(failure := as_call_error(error), self._dialect):
                raise failures.as_status(failure, self._dialect) from None
            return failures.as_embed_reply(failure, own.request_id)

    async def abort(self, message: pb.AbortRequest) -> pb.AbortResponse:
        request_id, name = message.request_id, quote(message.request_id)
        if not await self._site.abort(request_id):
            success = self._dialect.aborts_always_succeed
            return pb.AbortResponse(success=success, message=f"no request {name} is in progress")
        _log.info("aborted %s, for the reason %s", name, quote(message.reason))
        return pb.AbortResponse(success=True, message=f"aborted {name}")

    async def flush_cache(self, message: common.FlushCacheRequest) -> common.FlushCacheResponse:
        flushed = await self._worker.flush_cache(checks.number("timeout_s", message.timeout_s, 0))
        outcome = "the cache is empty" if flushed else "requests are in progress"
        return common.FlushCacheResponse(success=flushed, message=outcome)
