"""The calls of `sglang.api.v1.SglangService`."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from google.protobuf.message import Message
from grpc import StatusCode

from sglang_scheduler import info
from sglang_scheduler._checks import shown
from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire import sglang_engine
from sglang_scheduler._wire.codec import ServerTraits, TokenText
from sglang_scheduler._wire.native import reports
from sglang_scheduler._wire.native.reader import servers_text_will_do
from sglang_scheduler._wire.native.sglang_stream import SglangReader
from sglang_scheduler._wire.protobuf_codec import (
    ProtobufCodec,
    profile_fields,
    proto_flag,
    succeeded,
)
from sglang_scheduler._wire.rpc import Query, Rpc, Series, StreamRpc
from sglang_scheduler.errors import ProtocolError, ServerError
from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb
from sglang_scheduler.types import Prompt

_OUTPUT_ROOM = 6  # The longest prompt is this much shorter than the context.


class SglangCodec(ProtobufCodec):
    """Speaks SGLang's own service. It writes each default, as the server may prefer others."""

    def check(self, request: Request) -> None:
        super().check(request)
        sglang_engine.check(self.dialect, request)

    def options_in_doubt(self, request: Request) -> Iterable[str]:
        return sglang_engine.options_that_depend_on_flags(request)

    def traits(self, server: info.ServerInfo) -> ServerTraits:
        has_tokenizer = not server.server_args["skip_tokenizer_init"]
        lacks = sglang_engine.lacking(server.server_args)
        return ServerTraits(matches_stops=has_tokenizer, reads_text=has_tokenizer, lacks=lacks)

    def sends_text(self, request: Request) -> bool:
        return servers_text_will_do(request)

    def generate(
        self, request: Request, prompt: Prompt, token_text: TokenText
    ) -> StreamRpc[Update]:
        reads_text = request.decode and self.sends_text(request)
        message = _generate_request(request, prompt)
        if reads_text and request.logprobs:
            message.return_text_in_logprobs = True
        reader = SglangReader(self.dialect, request, prompt, token_text, reads_text=reads_text)
        path = self._path("Generate")
        return StreamRpc(
            path, message.SerializeToString(), reader.read, partial(self._explain, path)
        )

    def second_try(self, request: Request, refusal: ServerError) -> Request | None:
        return sglang_engine.without_limit(request, refusal)

    def abort(self, request_id: str) -> Rpc[bool]:
        request = pb.AbortRequest(rid=request_id)
        return self._unary("Abort", request, pb.AbortResponse, lambda reply: reply.success)

    def health(self) -> Rpc[info.Health]:
        def convert(reply: pb.HealthCheckResponse) -> info.Health:
            return info.Health(healthy=reply.healthy, message="")

        return self._unary("HealthCheck", pb.HealthCheckRequest(), pb.HealthCheckResponse, convert)

    def model_info(self) -> Query[info.ModelInfo]:
        return Series(self._both_reports(), _model_info)

    def server_info(self) -> Query[info.ServerInfo]:
        return Series(self._both_reports(), _server_info)

    def _both_reports(self) -> list[Rpc[Any]]:
        return [
            self._unary("GetModelInfo", pb.GetModelInfoRequest(), pb.GetModelInfoResponse, _same),
            self._unary(
                "GetServerInfo", pb.GetServerInfoRequest(), pb.GetServerInfoResponse, _same
            ),
        ]

    def start_profile(self, options: info.ProfileOptions) -> Rpc[str]:
        fields = profile_fields(options)
        if fields.get("activities") is not None:
            fields["activities"] = pb.StringList(items=fields["activities"])
        return self._profile("StartProfile", pb.StartProfileRequest(**fields))

    def stop_profile(self) -> Rpc[str]:
        return self._profile("StopProfile", pb.StopProfileRequest())

    def _profile(self, method: str, request: Message) -> Rpc[str]:
        return self._unary(method, request, pb.ProfileResponse, lambda r: succeeded(r).message)

    def load_lora(self, lora_id: str, path: str, name: str | None, pinned: bool) -> Rpc[list[str]]:
        request = pb.LoadLoraAdapterRequest(
            lora_name=reports.adapter_name(self.dialect, lora_id, name),
            lora_path=path,
            pinned=proto_flag("pinned", pinned),
        )
        return self._unary("LoadLoraAdapter", request, pb.LoraUpdateResponse, _adapter_names)

    def unload_lora(self, lora_id: str, name: str | None) -> Rpc[list[str]]:
        name = reports.adapter_name(self.dialect, lora_id, name)
        request = pb.UnloadLoraAdapterRequest(lora_name=name)
        return self._unary("UnloadLoraAdapter", request, pb.LoraUpdateResponse, _adapter_names)

    def open_session(self, session_id: str, idle_timeout_s: float | None) -> Rpc[None]:
        request = pb.OpenSessionRequest(**sglang_engine.opening(session_id, idle_timeout_s))
        rpc = self._unary("OpenSession", request, pb.OpenSessionResponse, lambda _: None)
        return dataclasses.replace(rpc, retries=False)

    def close_session(self, session_id: str) -> Rpc[None]:
        request = pb.CloseSessionRequest(session_id=session_id)
        return self._unary("CloseSession", request, pb.CloseSessionResponse, lambda _: None)


def _generate_request(request: Request, prompt: Prompt) -> pb.GenerateRequest:
    message = pb.GenerateRequest(
        rid=pb.StringOrList(one=request.request_id),
        stream=request.stream,
        sampling_params=pb.SamplingParamsOrList(one=_sampling_params(request)),
        require_reasoning=request.require_reasoning or None,
    )
    if isinstance(prompt, str):
        message.text.one = prompt
    else:
        message.input_ids.one.ids.extend(prompt)
    if request.logprobs:
        message.return_logprob.one = True
    if request.prompt_logprobs:
        message.logprob_start_len.one = max(request.prompt_logprobs_from - 1, 0)
        message.return_prompt_token_ids = isinstance(prompt, str)
    if request.top_logprobs:
        message.top_logprobs_num.one = request.top_logprobs
    if request.token_ids_logprob:
        message.token_ids_logprob.one.ids.extend(request.token_ids_logprob)
    if request.cache_salt:
        message.cache_salt.one = request.cache_salt
    if request.lora_id:
        message.lora_path.one.value = request.lora_id
    if request.turn:
        message.session_params = json.dumps(sglang_engine.session_params(request.turn))
    return message


def _sampling_params(request: Request) -> pb.SamplingParams:
    params = pb.SamplingParams(
        **sglang_engine.sampling_fields(request),
        use_remaining_context=request.max_new_tokens is None or None,
        sampling_seed=request.seed,
        regex=request.regex,
        json_schema=request.json_schema,
        ebnf=request.ebnf,
        structural_tag=request.structural_tag,
        custom_params=_json(request.custom_params) if request.custom_params else None,
    )
    if request.stop:
        params.stop.many.items.extend(request.stop)
    if request.stop_token_ids:
        params.stop_token_ids.items.extend(request.stop_token_ids)
    return params


def _json(values: Mapping[str, Any]) -> str:
    try:
        return json.dumps(values, allow_nan=False, separators=(",", ":"), sort_keys=True)
    except (TypeError, ValueError) as error:
        raise TypeError(f"custom_params must hold JSON, got {shown(values)}") from error


def _same(reply: Message) -> Message:
    return reply


def _model_info(model: pb.GetModelInfoResponse, server: pb.GetServerInfoResponse) -> info.ModelInfo:
    try:
        defaults = dict(json.loads(model.preferred_sampling_params or "null") or {})
    except (ValueError, TypeError, RecursionError) as error:
        raise ProtocolError(f"GetModelInfo holds invalid JSON: {error}") from error
    context = server.max_context_length
    room = min(context, server.max_total_num_tokens or context)
    return reports.model(
        model_path=model.model_path,
        tokenizer_path=model.tokenizer_path,
        served_model_name=model.served_model_name,
        model_type=model.model_type,
        architectures=model.architectures[:],
        weight_version=model.weight_version,
        is_generation=model.is_generation,
        max_context_length=context or None,
        max_req_input_len=max(room - _OUTPUT_ROOM, 0),
        default_sampling=defaults,
    )


def _server_info(
    model: pb.GetModelInfoResponse, server: pb.GetServerInfoResponse
) -> info.ServerInfo:
    settings = reports.settings(model) | reports.settings(server)
    return reports.server("sglang", server.version, server.max_total_num_tokens, settings)


def _adapter_names(reply: pb.LoraUpdateResponse) -> list[str]:
    if not reply.success:
        raise ServerError(StatusCode.FAILED_PRECONDITION, reply.error_message)
    return sorted(reply.loaded_adapters)
