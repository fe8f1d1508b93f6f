"""The table of a revision's RPCs."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from sglang_scheduler.proto.sglang import common_pb2 as common
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....worker.errors import CallError, ErrorKind
from ....worker.worker import Worker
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
from ..shared.kv_events import KvEvents
from ..shared.tokenizer_archive import TokenizerArchive
from .dialects import dialect_of
from .information import InformationRpcs
from .lora import LoraRpcs
from .request_rpcs import RequestRpcs
from .translate import Translator


def services(worker: Worker, ports: Ports) -> list[Service]:
    dialect = dialect_of(worker.deployment.config)
    translator = Translator(dialect)
    requests = RequestRpcs(worker, dialect, translator)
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
    # Later releases of a revision outgrew the schema that reflection shows.
    if dialect.model_info_lacks is not None and "GetModelInfo" in methods:
        methods["GetModelInfo"] = unary(pb.GetModelInfoRequest, information.model)
    if dialect.loads_time_out_s is not None:
        methods["GetLoads"] = unary(pb.GetLoadsRequest, information.unanswered_loads)
    name = "sglang.grpc.scheduler.SglangScheduler"
    standard = dialect.has_standard_health, dialect.has_additions
    return [Service(name, methods, translator.stubs, *standard)]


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
