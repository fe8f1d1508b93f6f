"""The calls of `vllm.grpc.engine.VllmEngine`."""

import dataclasses
import os
from collections.abc import Iterable, Sequence

from google.protobuf.message import Message
from grpc import StatusCode

from sglang_scheduler import info
from sglang_scheduler._input.request import GREEDY_BELOW, Request
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler._wire import vllm_engine
from sglang_scheduler._wire.codec import ServerTraits
from sglang_scheduler._wire.images import image_url
from sglang_scheduler._wire.rpc import Rpc, parse
from sglang_scheduler._wire.smg.base import SmgCodec, fields_of
from sglang_scheduler._wire.smg.reader import Reader
from sglang_scheduler.errors import ProtocolError, ServerError
from sglang_scheduler.proto.vllm import common_pb2
from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb
from sglang_scheduler.types import Prompt

_CONSTRAINTS = {name: name for name in ("regex", "json_schema", "structural_tag")}
_CONSTRAINTS["ebnf"] = "grammar"
_KV_TRANSFER = ("kv_transfer_params", "kv_transfer_params_json")
_READS_IMAGES = "mm_processor"  # A server that reads images fills this field of GetServerInfo.


class _Reader(Reader):
    """vLLM sends a sample either in chunks or whole in its complete, never partly in each."""

    _scores_whole_prompt = True

    def read(self, data: bytes) -> Update | None:
        response = parse(pb.GenerateResponse, data)
        kind = response.WhichOneof("response")
        if kind == "chunk":
            chunk = response.chunk
            return self._update(chunk, chunk.index, chunk.token_ids[:], None)
        return self._complete(response.complete) if kind == "complete" else None

    def _complete(self, complete: pb.GenerateComplete) -> Update:
        reason, matched_stop = complete.finish_reason, self._matched_stop(complete)
        if reason == "error":
            raise ServerError(StatusCode.INTERNAL, f"the engine failed on sample {complete.index}")
        if reason == "stop" and matched_stop is None and complete.output_ids:
            matched_stop = complete.output_ids[-1]  # vLLM leaves the main EOS unnamed.
        # After chunks, a complete only repeats the last of them.
        ids = [] if self._token_counts.get(complete.index) else complete.output_ids[:]
        self._check_prompt_logprobs(complete)
        return self._update(complete, complete.index, ids, Finish(reason, matched_stop))


class VllmCodec(SmgCodec):
    """Speaks smg's service for vLLM, and gives each option the meaning that it has in SGLang."""

    _pb = pb
    _reader = _Reader

    def check(self, request: Request) -> None:
        super().check(request)
        vllm_engine.check(self.dialect, request)

    def options_in_doubt(self, request: Request) -> Iterable[str]:
        return (name for name in request.request_fields or () if name in _KV_TRANSFER)

    def extensions_for(self, request: Request) -> dict[str, str]:
        """A server from before `media_refs` would skip that field, and so lose the images."""
        return {"images": _READS_IMAGES} if request.images else {}

    def traits(self, server: info.ServerInfo) -> ServerTraits:
        reads_images = server.server_args.get(_READS_IMAGES)
        ignored = () if server.server_args.get("kv_connector") else _KV_TRANSFER
        return ServerTraits(
            extensions=frozenset([_READS_IMAGES] if reads_images else []),
            lacks=dict.fromkeys(ignored, "it has no KV connector"),
        )

    def _generate_request(self, request: Request, prompt_ids: Sequence[int]) -> Message:
        images = [pb.MediaRef(modality=common_pb2.IMAGE, url=image_url(e)) for e in request.images]
        return pb.GenerateRequest(
            request_id=request.request_id,
            tokenized=pb.TokenizedInput(input_ids=prompt_ids),
            sampling_params=_sampling_params(request),
            stream=request.stream,
            media_refs=pb.MediaRefs(items=images) if images else None,
        )

    def abort(self, request_id: str) -> Rpc[bool]:
        request = pb.AbortRequest(request_ids=[request_id])
        return self._unary("Abort", request, pb.AbortResponse, lambda _: True)

    def embed(self, prompt: Prompt, segments: Sequence[int] = ()) -> Rpc[list[float]]:
        assert not isinstance(prompt, str)
        if any(segments):
            raise self.lacks("a pair's segments in Embed")
        tokenized = pb.TokenizedInput(input_ids=prompt)
        request = pb.EmbedRequest(request_id=os.urandom(16).hex(), tokenized=tokenized)
        return self._unary("Embed", request, pb.EmbedResponse, _vector)

    def server_info(self) -> Rpc[info.ServerInfo]:
        request = pb.GetServerInfoRequest()
        return self._unary("GetServerInfo", request, pb.GetServerInfoResponse, _server_info)

    def loads(self, dp_rank: int | None, include: Sequence[str]) -> Rpc[list[info.Load]]:
        if sections := set(include) - {"core", "all"}:
            raise self.lacks(f"include={min(sections)!r} in GetLoads")
        return super().loads(dp_rank, include)

    def flush_cache(self, wait_s: float, timeout_s: float | None) -> Rpc[bool]:
        rpc = super().flush_cache(wait_s, timeout_s)
        wait_ends_first = wait_s > 0 and (timeout_s is None or wait_s < timeout_s)

        def on_error(error: ServerError) -> bool:
            is_busy = wait_ends_first and error.code is StatusCode.DEADLINE_EXCEEDED
            return False if is_busy else rpc.on_error(error)

        return dataclasses.replace(rpc, on_error=on_error)

    def start_profile(self, options: info.ProfileOptions) -> Rpc[str]:
        if options:
            raise self.lacks(f"{min(options)} in StartProfile")
        return super().start_profile(options)

    def load_lora(self, lora_id: str, path: str, name: str | None, pinned: bool) -> Rpc[list[str]]:
        raise self.lacks("LoadLoRAAdapter")

    def unload_lora(self, lora_id: str, name: str | None) -> Rpc[list[str]]:
        raise self.lacks("UnloadLoRAAdapter")

    def list_loras(self) -> Rpc[list[info.LoraAdapter]]:
        raise self.lacks("ListLoadedLoRAAdapters")


def _sampling_params(request: Request) -> pb.SamplingParams:
    # A row opens with the chosen token, so one more entry is needed to hold all the best.
    row = request.top_logprobs and min(request.top_logprobs + 1, vllm_engine.MAX_LOGPROBS)
    params = pb.SamplingParams(
        n=request.n,
        max_tokens=1 if request.max_new_tokens == 0 else request.max_new_tokens,
        min_tokens=request.min_new_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=max(request.top_k, 0),
        min_p=request.min_p,
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias=request.logit_bias,
        seed=request.seed,
        stop=request.stop,
        # As in SGLang, ignore_eos covers stop tokens, and stop strings see special tokens.
        stop_token_ids=() if request.ignore_eos else request.stop_token_ids,
        skip_special_tokens=False,
        ignore_eos=request.ignore_eos,
        spaces_between_special_tokens=request.spaces_between_special_tokens,
        include_stop_str_in_output=request.no_stop_trim,
        logprobs=row if request.logprobs else None,
        prompt_logprobs=row if request.prompt_logprobs else None,
    )
    if request.temperature < GREEDY_BELOW:  # vLLM refuses 0 with several samples.
        params.temperature, params.top_k = (1, 1) if request.n > 1 else (0, 0)
    for name, field in _CONSTRAINTS.items():
        if text := getattr(request, name):
            setattr(params, field, text)
    return params


def _vector(reply: pb.EmbedResponse) -> list[float]:
    if not reply.embedding:
        raise ProtocolError("the reply to Embed holds no vector")
    return reply.embedding[:]


def _server_info(reply: pb.GetServerInfoResponse) -> info.ServerInfo:
    state = fields_of(reply, info.ServerInfo)
    names = sorted(reply.DESCRIPTOR.fields_by_name.keys() - state.keys())
    return info.ServerInfo(
        server_args={name: getattr(reply, name) for name in names},
        scheduler_info={},
        sglang_version="",
        max_total_num_tokens=0,
        **state,
    )
