"""The calls of `vllm.Inference` and `vllm.Control`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.protobuf.wrappers_pb2 import Int32Value

from sglang_scheduler import info
from sglang_scheduler._input.request import GREEDY_BELOW, Request
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire import vllm_engine
from sglang_scheduler._wire.codec import TokenText
from sglang_scheduler._wire.dialects import VLLM_CONTROL_SERVICE
from sglang_scheduler._wire.native import reports
from sglang_scheduler._wire.native.reader import servers_text_will_do
from sglang_scheduler._wire.native.vllm_stream import VllmReader
from sglang_scheduler._wire.protobuf_codec import ProtobufCodec
from sglang_scheduler._wire.rpc import Query, Rpc, Series, StreamRpc
from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb
from sglang_scheduler.types import Prompt

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)

_CONSTRAINTS = {name: name for name in ("regex", "structural_tag")}
_CONSTRAINTS |= {"json_schema": "json", "ebnf": "grammar"}
_SERVING = 1  # The reply of grpc.health.v1 is one number, and this is the good one.


class VllmCodec(ProtobufCodec):
    """Speaks vLLM's own services. It writes each default, as the model's config may have others."""

    def check(self, request: Request) -> None:
        super().check(request)
        vllm_engine.check(self.dialect, request)
        if request.token_ids_logprob and request.top_logprobs:
            raise self.lacks("token_ids_logprob together with top_logprobs")
        if request.json_schema and not request.json_schema.lstrip().startswith("{"):
            raise self.lacks("a json_schema that is no JSON object: the engine dies of it")

    def sends_text(self, request: Request) -> bool:
        return servers_text_will_do(request)

    def generate(
        self, request: Request, prompt: Prompt, token_text: TokenText
    ) -> StreamRpc[Update]:
        reads_text = request.decode and self.sends_text(request)
        message = _generate_request(request, prompt, reads_text)
        reader = VllmReader(self.dialect, request, prompt, token_text)
        path = self._path("GenerateStream" if request.stream else "Generate")
        return StreamRpc(
            path, message.SerializeToString(), reader.read, partial(self._explain, path)
        )

    def abort(self, request_id: str) -> Rpc[bool]:
        request = pb.AbortRequest(request_ids=[request_id])
        return self._control("Abort", request, pb.AbortResponse, lambda _: True)

    def health(self) -> Rpc[info.Health]:
        def convert(reply: Int32Value) -> info.Health:
            healthy = reply.value == _SERVING
            return info.Health(healthy=healthy, message="" if healthy else "it is not serving")

        return self._unary("grpc.health.v1.Health/Check", Empty(), Int32Value, convert)

    def model_info(self) -> Query[info.ModelInfo]:
        model = self._control("GetModelInfo", Empty(), pb.ModelInfo, lambda reply: reply)
        context = self._control("GetServerInfo", Empty(), pb.ServerInfo, lambda r: r.max_model_len)
        return Series([model, context], _model_info)

    def server_info(self) -> Rpc[info.ServerInfo]:
        return self._control("GetServerInfo", Empty(), pb.ServerInfo, _server_info)

    def load_lora(
        self, lora_id: str, path: str, name: str | None, pinned: bool
    ) -> Query[list[str]]:
        if pinned:
            raise self.lacks("pinned in LoadLora")
        name = reports.adapter_name(self.dialect, lora_id, name)
        return self._change("LoadLora", pb.LoadLoraRequest(lora_name=name, source_path=path))

    def unload_lora(self, lora_id: str, name: str | None) -> Query[list[str]]:
        name = reports.adapter_name(self.dialect, lora_id, name)
        return self._change("UnloadLora", pb.UnloadLoraRequest(lora_name=name))

    def _change(self, method: str, request: Message) -> Query[list[str]]:
        """The reply names one adapter, and the caller is owed all that are loaded."""
        change = self._control(method, request, Empty, lambda _: None)
        return Series([change, self.list_loras()], lambda _, loaded: [e.lora_id for e in loaded])

    def list_loras(self) -> Rpc[list[info.LoraAdapter]]:
        return self._control("ListLoras", Empty(), pb.ListLorasResponse, _adapters)

    def _control(
        self, method: str, request: Message, reply: type[_M], convert: Callable[[_M], _T]
    ) -> Rpc[_T]:
        return self._unary(f"{VLLM_CONTROL_SERVICE}/{method}", request, reply, convert)


def _generate_request(request: Request, prompt: Prompt, reads_text: bool) -> pb.GenerateRequest:
    message = pb.GenerateRequest(
        request_id=request.request_id,
        temperature=request.temperature if request.temperature >= GREEDY_BELOW else 0,
        sampling=pb.RandomSampling(
            top_k=max(request.top_k, 0), top_p=request.top_p, min_p=request.min_p, seed=request.seed
        ),
        decoding=_decoding(request),
        stopping=pb.StoppingCriteria(
            max_new_tokens=1 if request.max_new_tokens == 0 else request.max_new_tokens or 0,
            min_new_tokens=request.min_new_tokens,
            # As in SGLang, ignore_eos covers stop tokens.
            stop_token_ids=() if request.ignore_eos else request.stop_token_ids,
            stop_strings=request.stop,
            include_stop_strings=request.no_stop_trim,
            ignore_eos=request.ignore_eos,
        ),
        response=_response_options(request, reads_text),
        kv=pb.KVCacheParameters(cache_salt=request.cache_salt) if request.cache_salt else None,
        media=map(_image, request.images),
        lora_name=request.lora_id or "",
        stream_interval=request.stream_interval,
    )
    if isinstance(prompt, str):
        message.text = prompt
    else:
        message.token_ids.ids.extend(prompt)
    return message


def _decoding(request: Request) -> pb.DecodingParameters:
    constraint = {field: getattr(request, name) for name, field in _CONSTRAINTS.items()}
    return pb.DecodingParameters(
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias=request.logit_bias,
        structured_output=pb.StructuredOutput(**constraint) if request.is_constrained else None,
    )


def _response_options(request: Request, reads_text: bool) -> pb.ResponseOptions:
    options = pb.ResponseOptions(
        output_token_ids=True,
        output_text=reads_text or bool(request.stop),  # Only its text lets the server match stops.
        skip_special_tokens=reads_text and request.skip_special_tokens,
        output_logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        prompt_token_ids=request.prompt_logprobs,
    )
    if request.token_ids_logprob:
        options.output_candidates.token_ids.ids.extend(request.token_ids_logprob)
    if request.top_logprobs:
        options.output_candidates.top_n = request.top_logprobs
        if request.prompt_logprobs:
            options.prompt_candidates.top_n = request.top_logprobs
    return options


def _image(image: bytes | str) -> pb.MediaItem:
    field = "raw_bytes" if isinstance(image, bytes) else "url"
    source: dict[str, Any] = {"data_uri" if image[:5] == "data:" else field: image}
    return pb.MediaItem(modality=pb.MODALITY_IMAGE, **source)


def _model_info(model: pb.ModelInfo, context: int) -> info.ModelInfo:
    return reports.model(
        model_path=model.model_id,
        tokenizer_path=model.model_id,
        served_model_name=model.served_model_name,
        is_generation=True,
        supports_vision=model.supports_multimodal,
        max_context_length=context or None,
        max_req_input_len=max(context - 1, 0),
    )


def _server_info(reply: pb.ServerInfo) -> info.ServerInfo:
    pool_tokens = reply.total_kv_blocks * reply.kv_block_size
    return reports.server("vllm", reply.engine_version, pool_tokens, reports.settings(reply))


def _adapters(reply: pb.ListLorasResponse) -> list[info.LoraAdapter]:
    return [
        info.LoraAdapter(
            lora_id=each.lora_name,
            lora_name=each.lora_name,
            lora_path=each.source_path,
            pinned=False,
        )
        for each in reply.adapters
    ]
