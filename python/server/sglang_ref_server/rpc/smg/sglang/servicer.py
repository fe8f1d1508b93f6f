"""The RPCs that make the engine work, and the table of all of them."""

import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....worker import limits
from ....worker.errors import CallError, ErrorKind, as_call_error, quote
from ....worker.generation.params import EmbedParams, GenerateParams
from ....worker.worker import Worker
from ...caller import Caller
from ...service import (
    Method,
    Ports,
    Service,
    streaming,
    streaming_with_caller,
    unary,
    unary_with_caller,
)
from ..shared import profiling
from ..shared.call_info import call_info
from ..shared.kv_events import KvEvents
from ..shared.tokenizer_archive import TokenizerArchive
from . import failures
from .dialects import DIALECTS, Dialect
from .embed import decode_embed, encode_embed
from .information import InformationRpcs
from .lora import LoraRpcs
from .requests import decode_generate
from .responses import encode
from .translate import Translator

_log = logging.getLogger(__name__)


def services(worker: Worker, ports: Ports) -> list[Service]:
    dialect = DIALECTS[worker.deployment.config.protocol]
    translator = Translator(dialect)
    requests = _RequestRpcs(worker, dialect, translator)
    information, lora = InformationRpcs(worker, ports, dialect), LoraRpcs(worker)
    archive = TokenizerArchive(worker.deployment)
    subscribe = KvEvents(worker, resumes=dialect.resumes_kv_events).subscribe

    # Where a handler names no class, it takes the revision's own message.
    calls: dict[str, tuple[type[Message] | None, Callable[[Any], Awaitable[Message]]]] = {
        "HealthCheck": (None, information.health),
        "Abort": (pb.AbortRequest, requests.abort),
        "FlushCache": (common.FlushCacheRequest, requests.flush_cache),
        "GetModelInfo": (pb.GetModelInfoRequest, information.model),
        "GetServerInfo": (pb.GetServerInfoRequest, information.server),
        "GetLoads": (pb.GetLoadsRequest, information.loads),
        "StartProfile": (common.StartProfileRequest, partial(profiling.start, worker)),
        "StopProfile": (common.StopProfileRequest, partial(profiling.stop, worker)),
        "LoadLoRAAdapter": (pb.LoadLoRAAdapterRequest, lora.load),
        "UnloadLoRAAdapter": (pb.UnloadLoRAAdapterRequest, lora.unload),
        "ListLoadedLoRAAdapters": (pb.ListLoadedLoRAAdaptersRequest, lora.describe),
    }
    calls |= dict.fromkeys(dialect.unimplemented, (None, _unimplemented))
    rpcs = translator.rpcs
    methods = {name: _translated(translator, name, *calls[name]) for name in calls & rpcs.keys()}
    methods |= {
        "Generate": streaming_with_caller(rpcs["Generate"][0], requests.generate),
        "Embed": unary_with_caller(rpcs["Embed"][0], requests.embed),
        "GetTokenizer": streaming(common.GetTokenizerRequest, archive.send),
        "SubscribeKvEvents": streaming(
            common.SubscribeKvEventsRequest, subscribe, headers_first=True
        ),
    }
    methods = {name: methods[name] for name in rpcs}
    name = "sglang.grpc.scheduler.SglangScheduler"
    return [Service(name, methods, translator.stubs, dialect.has_standard_health)]


def _translated(
    translator: Translator,
    name: str,
    kind: type[Message] | None,
    handler: Callable[[Any], Awaitable[Message]],
) -> Method:
    request_type, reply_type = translator.rpcs[name]

    async def serve(message: Message) -> Message:
        reply = await handler(translator.widen(message, kind) if kind else message)
        return translator.narrow(reply, reply_type)

    return unary(request_type, serve)


async def _unimplemented(_: Message) -> Message:
    raise CallError(ErrorKind.UNSUPPORTED, "Method not implemented!")  # These are grpcio's words.


class _RequestRpcs:
    """Generate and Embed take the revision's own message, since the journal shows that one."""

    def __init__(self, worker: Worker, dialect: Dialect, translator: Translator) -> None:
        self._worker, self._dialect, self._translator = worker, dialect, translator

    async def generate(self, message: Any, caller: Caller) -> AsyncGenerator[Message, None]:
        dialect, translator, deployment = self._dialect, self._translator, self._worker.deployment
        reply_type = translator.rpcs["Generate"][1]
        unfinished = set(range(min(max(message.sampling_params.n, 1), limits.SAMPLES)))

        def translate() -> GenerateParams:
            widened = translator.widen(message, pb.GenerateRequest)
            return decode_generate(widened, dialect, deployment.config)

        info = call_info("Generate", message, caller)
        replies = self._worker.generate(caller, info, translate, dialect.stream)
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    if reply.output is not None:
                        unfinished.discard(reply.update.index)
                    yield translator.narrow(encode(reply, deployment, dialect), reply_type)
        except Exception as error:
            if not failures.is_in_band(failure := as_call_error(error), dialect):
                raise failures.as_status(failure, dialect) from None
            indexes = sorted(unfinished) if message.stream else [0] * len(unfinished)
            request_id = message.request_id[: limits.NAME_CHARS]
            for response in failures.as_messages(failure, request_id, indexes):
                yield translator.narrow(response, reply_type)

    async def embed(self, message: Any, caller: Caller) -> Message:
        translator, info = self._translator, call_info("Embed", message, caller)

        def translate() -> EmbedParams:
            return decode_embed(translator.widen(message, pb.EmbedRequest))

        try:
            reply = encode_embed(info.request_id, await self._worker.embed(caller, info, translate))
        except Exception as error:
            if not failures.is_in_band(failure := as_call_error(error), self._dialect):
                raise failures.as_status(failure, self._dialect) from None
            reply = failures.as_embed_reply(failure, info.request_id)
        return translator.narrow(reply, translator.rpcs["Embed"][1])

    async def abort(self, message: pb.AbortRequest) -> pb.AbortResponse:
        name = quote(message.request_id)
        if not await self._worker.abort(message.request_id):
            success = self._dialect.aborts_always_succeed
            return pb.AbortResponse(success=success, message=f"no request {name} is in progress")
        _log.info("aborted %s, for the reason %s", name, quote(message.reason))
        return pb.AbortResponse(success=True, message=f"aborted {name}")

    async def flush_cache(self, message: common.FlushCacheRequest) -> common.FlushCacheResponse:
        flushed = await self._worker.flush_cache(message.timeout_s)
        outcome = "the cache is empty" if flushed else "requests are in progress"
        return common.FlushCacheResponse(success=flushed, message=outcome)
