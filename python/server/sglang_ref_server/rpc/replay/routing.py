"""Decides who answers each method: the player, or one of the services that it keeps beside it."""

import importlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from sglang_scheduler._recording import schemas
from sglang_scheduler.proto import admin as admin_stubs
from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...worker import executors
from ...worker.errors import CallError, ErrorKind
from .. import reflection
from ..admin.journal import render_journal
from ..caller import Context
from ..service import Method, unary
from .player import Player

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"

_CHECK, _WATCH = (f"/{health.SERVICE_NAME}/{name}" for name in ("Check", "Watch"))


class Router(grpc.GenericRpcHandler):
    """Gives gRPC the handler for each call. It belongs to the event loop.

    Health and reflection answer as they were recorded. A recording may well have neither, and
    probes and clients need them, so a healthy server of the same protocol answers for the rest.
    """

    def __init__(self, player: Player, *, serves_admin: bool) -> None:
        self._player, self._recording = player, player.recording
        self._admin = _admin_methods(player) if serves_admin else {}
        self._health: Any = health.aio.HealthServicer()
        names = [*self._recording.services, *[schemas.ADMIN_SERVICE] * serves_admin]
        package = self._recording.protocol.replace("-", "_").replace(".", "_")
        stubs = [importlib.import_module(f"sglang_scheduler.proto.{package}")]
        self._reflection = reflection.servicer(
            [*names, health.SERVICE_NAME], stubs + [admin_stubs] * serves_admin, with_v1=True
        )
        # Reflection is a dialogue, and each caller asks its own questions in its own order.
        self._described = {
            question: answer
            for call in self._recording.calls
            if schemas.split(call.method)[0] in reflection.SERVICES
            for question, answer in zip(call.requests, call.replies, strict=False)
        }

    async def start(self) -> None:
        for name in ("", *self._recording.services):
            await self._health.set(name, "SERVING")

    async def stop_serving(self) -> None:
        await self._health.enter_graceful_shutdown()

    def service(self, handler_call_details: Any) -> "Handler":
        path: str = handler_call_details.method
        service, name = schemas.split(path)
        is_recorded = self._recording.has(path)
        if service == schemas.ADMIN_SERVICE and name in self._admin:
            return self._admin[name](0)
        if service in reflection.SERVICES and not self._recording.refusal(path):
            return grpc.stream_stream_rpc_method_handler(self._reflect)
        if path in (_CHECK, _WATCH) and (self._player.stopping.is_set() or not is_recorded):
            return self._standard_health(name)
        return grpc.stream_stream_rpc_method_handler(partial(self._player.serve, path))

    def _standard_health(self, name: str) -> "Handler":
        is_unary = name == "Check"
        make = (grpc.unary_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler)[is_unary]
        request, reply = health_pb2.HealthCheckRequest, health_pb2.HealthCheckResponse
        return make(getattr(self._health, name), request.FromString, reply.SerializeToString)

    async def _reflect(self, questions: AsyncIterator[bytes], context: Context) -> None:
        async for question in questions:
            if question in self._described:
                await context.write(self._described[question])
                continue
            try:
                async for reply in self._reflection.ServerReflectionInfo(_one(question), context):
                    await context.write(reply.SerializeToString())
            except DecodeError:
                problem = "the request is not a valid ServerReflectionRequest"
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)


async def _one(question: bytes) -> AsyncIterator[reflection_pb2.ServerReflectionRequest]:
    yield reflection_pb2.ServerReflectionRequest.FromString(question)


def _admin_methods(player: Player) -> dict[str, Method]:
    """Tests steer the player with these. Any other admin RPC is answered from the recording."""
    pool = executors.Pool(1, "journal")

    async def reset(_: pb.ResetRequest) -> pb.ResetResponse:
        player.reset()
        return pb.ResetResponse()

    async def release_stalls(_: pb.ReleaseStallsRequest) -> pb.ReleaseStallsResponse:
        return pb.ReleaseStallsResponse(released=player.release_stalls())

    async def read_journal(wanted: pb.ReadJournalRequest) -> pb.ReadJournalResponse:
        while not player.journal.has(wanted.arrived, wanted.ended, wanted.stalled):
            await player.journal.changed.wait()
        return await executors.run(pool, partial(render_journal, player.journal.snapshot(), None))

    async def set_script(_: pb.SetScriptRequest) -> pb.SetScriptResponse:
        raise CallError(ErrorKind.WRONG_STATE, "rules: under --replay, only the recording answers")

    return {
        "Reset": unary(pb.ResetRequest, reset),
        "ReleaseStalls": unary(pb.ReleaseStallsRequest, release_stalls),
        "ReadJournal": unary(pb.ReadJournalRequest, read_journal),
        "SetScript": unary(pb.SetScriptRequest, set_script),
    }
