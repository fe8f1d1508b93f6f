"""SGLang's own service, sglang.api.v1."""

import functools
import importlib
from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from sglang_scheduler._conformance.adapters.dialect import Dialect
from sglang_scheduler._conformance.adapters.frames import replies_of
from sglang_scheduler._conformance.adapters.interface import Adapter, pad
from sglang_scheduler._conformance.calls import Call, Rpc
from sglang_scheduler._conformance.replies import Answer, Logprobs, ModelInfo, Reply, Scores, TopRow
from sglang_scheduler._conformance.requests import Request

_SERVICE = "sglang.api.v1.SglangService"
_BAD_REQUEST, _ABORTED = 400, 499  # An error in a stream has one of HTTP's codes.


class ApiV1Adapter(Adapter):
    stubs = "sglang_api_v1.sglang_api_v1_pb2"
    dialect = Dialect(
        name="sglang-api-v1",
        services=(_SERVICE,),
        lacks=frozenset({"n", "eos_token_ids", "input_limit", "settings", "cache_flush"}),
        risky=frozenset({"seed"}),
        carries_text=True,
        takes_batches=True,
        field_names={
            "prompt": "input_ids",
            "tokens": "max_new_tokens",
            "seed": "sampling_seed",
            "ids": "output_ids",
            "context_length": "max_context_length",
        },
        validates_requests=True,
        ids_are_labels=True,
        reserved_tokens=6,
        refuses_excess_tokens=True,
        refuses_several_samples=True,
        refuses_zero_tokens=False,
        has_raw_logprobs=False,
        rows_open_with_chosen_token=False,
        names_matched_eos=True,
        ignore_eos_disables_stop_tokens=True,
        chunks_count_running_total=True,
    )

    @functools.cached_property
    def _pb(self) -> Any:
        return importlib.import_module(f"sglang_scheduler.proto.{self.stubs}")

    @functools.cached_property
    def _server(self) -> Any:
        return self._unary("GetServerInfo", Empty())

    def probe(self) -> Call[Any]:
        return self._start_unary(_SERVICE, "GetModelInfo", Empty(), Empty)

    def generate(self, request: Request, timeout_s: float | None = None) -> Call[list[Reply]]:
        message = self._pb.GenerateRequest(
            stream=request.stream,
            sampling_params={"one": _sampling_params(request)},
            **_prompt_fields(request),
            **_logprob_fields(request),
        )
        pad(message, request.padding_bytes)
        is_cumulative = not self._server.incremental_streaming_output

        def translate(items: list[Any]) -> list[Reply]:
            frames = map(_frame, items)
            return replies_of(frames, is_streamed=request.stream, is_cumulative=is_cumulative)

        item = self._pb.GenerateStreamItem
        rpc = Rpc(
            _SERVICE,
            "Generate",
            message,
            item,
            translate,
            error_in=_error,
            blames_request=_blames_request,
        )
        return self._channel.start(rpc, timeout_s)

    def abort(self, request_id: str) -> bool:
        return bool(self._unary("Abort", self._pb.AbortRequest(rid=request_id)).success)

    def health(self) -> Answer:
        return Answer(self._unary("HealthCheck", Empty()).healthy, "it gives no reason")

    def model_info(self) -> ModelInfo:
        reply = self._unary("GetModelInfo", Empty())
        return ModelInfo(
            name=reply.served_model_name or reply.model_path,
            generates=reply.is_generation,
            input_limit=0,
            context_length=self._server.max_context_length,
            json_fields={"preferred_sampling_params": reply.preferred_sampling_params},
        )

    def detokenize(self, ids: Sequence[int]) -> str:
        return str(self._unary("Detokenize", self._pb.DetokenizeRequest(tokens=ids)).text)

    def truncates_prompts(self) -> bool:
        return bool(self._server.allow_auto_truncate)

    def _unary(self, method: str, request: Message) -> Any:
        reply_type = getattr(self._pb, f"{method}Response")
        return self._start_unary(_SERVICE, method, request, reply_type).result()


def _prompt_fields(request: Request) -> dict[str, Any]:
    if request.batch:
        ids = [f"{request.request_id}-{index}" for index in range(len(request.batch))]
        prompts = [{"ids": prompt} for prompt in request.batch]
        return {"rid": {"many": {"items": ids}}, "input_ids": {"many": {"items": prompts}}}
    fields: dict[str, Any] = {"rid": {"one": request.request_id}}
    if request.text is not None:
        fields["text"] = {"one": request.text}
    elif not request.omits_prompt:
        fields["input_ids"] = {"one": {"ids": request.prompt}}
    return fields


def _sampling_params(request: Request) -> dict[str, Any]:
    params: dict[str, Any] = {"n": request.n, "ignore_eos": True, "skip_special_tokens": True}
    params |= {"temperature": 0, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
    params |= {"max_new_tokens": request.tokens, "sampling_seed": request.seed, **request.sampling}
    params["logit_bias"] = {str(token): bias for token, bias in request.bias.items()}
    params["ebnf"] = params.pop("ebnf_grammar", None)
    if "stop" in params:
        params["stop"] = {"many": {"items": params["stop"]}}
    if "stop_token_ids" in params:
        params["stop_token_ids"] = {"items": params["stop_token_ids"]}
    return params


def _logprob_fields(request: Request) -> dict[str, Any]:
    if request.top is None and request.score_from is None:
        return {}
    named = request.token_ids_logprob
    return {
        "return_logprob": {"one": True},
        "logprob_start_len": {"one": -1 if request.score_from is None else request.score_from},
        "top_logprobs_num": {"one": request.top or 0},
        "token_ids_logprob": {"one": {"ids": named}} if named else None,
    }


def _error(item: Any) -> str | None:
    """An Abort's error is how a sample ends, and a refusal with an index concerns only its item."""
    if not item.HasField("error") or _frame(item).kind is not None:
        return None
    return f"{item.error.error.code} {item.error.error.message}"


def _blames_request(item: Any) -> bool:
    return bool(item.error.error.code == _BAD_REQUEST)


def _frame(item: Any) -> Reply:
    if not item.HasField("frame"):
        return _ending(item.error)
    frame, meta = item.frame, item.frame.meta_info
    reason, matched = meta.finish_reason.WhichOneof("kind"), meta.finish_reason.stop.matched
    arm = matched.WhichOneof("value")
    output, prompt = meta.output_token_logprobs.entries, meta.input_token_logprobs.entries
    return Reply(
        kind="complete" if meta.HasField("finish_reason") else "chunk",
        request_id=meta.id,
        index=frame.index,
        ids=list(frame.output_ids.ids),
        text=frame.text,
        logprobs=Logprobs(
            ids=[entry.token_id for entry in output],
            values=[entry.logprob for entry in output if entry.HasField("logprob")],
            top_rows=_rows(meta.output_top_logprobs),
            named_rows=_rows(meta.output_token_ids_logprobs),
        ),
        scores=Scores(
            ids=[entry.token_id for entry in prompt],
            values=[entry.logprob if entry.HasField("logprob") else None for entry in prompt],
            top_rows=_rows(meta.input_top_logprobs),
        ),
        prompt_tokens=meta.prompt_tokens,
        completion_tokens=meta.completion_tokens,
        cached_tokens=meta.cached_tokens,
        finish_reason=reason or "",
        matched=getattr(matched, arm) if arm in ("token", "str") else None,
    )


def _ending(error: Any) -> Reply:
    empty = functools.partial(
        Reply, index=error.index, ids=[], prompt_tokens=0, completion_tokens=0, cached_tokens=0
    )
    if error.error.code == _ABORTED:
        return empty(kind="complete", finish_reason="abort")
    is_refusal = error.error.code == _BAD_REQUEST and error.HasField("index")
    return empty(kind="refusal" if is_refusal else None)


def _rows(rows: Iterable[Any]) -> list[TopRow]:
    entries = (each.row.entries for each in rows)
    return [TopRow([e.token_id for e in row], [e.logprob for e in row]) for row in entries]
