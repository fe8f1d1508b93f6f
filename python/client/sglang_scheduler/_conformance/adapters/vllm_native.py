"""vLLM's own services, vllm.Inference and vllm.Control."""

import dataclasses
import functools
import importlib
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from sglang_scheduler._conformance.adapters.dialect import Dialect
from sglang_scheduler._conformance.adapters.frames import replies_of
from sglang_scheduler._conformance.adapters.interface import Adapter, pad
from sglang_scheduler._conformance.calls import Call, Rpc
from sglang_scheduler._conformance.replies import Logprobs, ModelInfo, Reply, Scores, TopRow
from sglang_scheduler._conformance.requests import Request

_INFERENCE, _CONTROL = "vllm.Inference", "vllm.Control"
_REASONS = {1: "length", 2: "stop", 3: "abort"}
_CONSTRAINTS = {
    "regex": "regex",
    "json_schema": "json",
    "ebnf_grammar": "grammar",
    "structural_tag": "structural_tag",
}


class VllmNativeAdapter(Adapter):
    stubs = "vllm_native.vllm_native_pb2"
    dialect = Dialect(
        name="vllm-native",
        services=(_INFERENCE, _CONTROL),
        lacks=frozenset(
            {"n", "zero_tokens", "partial_scoring"}
            | {"echoed_request_id", "eos_token_ids", "input_limit", "settings", "cache_flush"}
        ),
        carries_text=True,
        field_names={
            "n": "num_sequences",
            "tokens": "max_new_tokens",
            "ids": "token_ids",
            "context_length": "max_model_len",
        },
        validates_requests=True,
        ids_are_labels=True,
        reserved_tokens=0,
        refuses_several_samples=True,
        refuses_zero_tokens=False,
        has_raw_logprobs=True,
        rows_open_with_chosen_token=False,
        names_matched_eos=True,
        ignore_eos_disables_stop_tokens=False,
        chunks_count_running_total=False,
    )

    @functools.cached_property
    def _pb(self) -> Any:
        return importlib.import_module(f"sglang_scheduler.proto.{self.stubs}")

    def probe(self) -> Call[Any]:
        return self._start_unary(_CONTROL, "GetModelInfo", Empty(), Empty)

    def generate(self, request: Request, timeout_s: float | None = None) -> Call[list[Reply]]:
        message = self._pb.GenerateRequest(
            request_id=request.request_id,
            response=_response_options(request),
            **_prompt_fields(request),
            **_option_fields(request),
        )
        pad(message, request.padding_bytes)

        def translate(messages: list[Any]) -> list[Reply]:
            frames = _frames(messages, are_rows_named=bool(request.token_ids_logprob))
            replies = replies_of(frames, is_streamed=request.stream, is_cumulative=False)
            return _with_totals(replies, messages)

        method = "GenerateStream" if request.stream else "Generate"
        reply_type = self._pb.GenerateResponse
        rpc = Rpc(_INFERENCE, method, message, reply_type, translate, is_preamble=_is_preamble)
        return self._channel.start(rpc, timeout_s)

    def abort(self, request_id: str) -> None:
        self._control("Abort", self._pb.AbortRequest(request_ids=[request_id]), Empty)

    def model_info(self) -> ModelInfo:
        model = self._control("GetModelInfo", Empty(), self._pb.ModelInfo)
        server = self._control("GetServerInfo", Empty(), self._pb.ServerInfo)
        return ModelInfo(
            name=model.served_model_name or model.model_id,
            generates=True,
            input_limit=0,
            context_length=server.max_model_len,
        )

    def _control(self, method: str, request: Message, reply_type: type[Message]) -> Any:
        return self._start_unary(_CONTROL, method, request, reply_type).result()


def _prompt_fields(request: Request) -> dict[str, Any]:
    if request.text is not None:
        return {"text": request.text}
    return {} if request.omits_prompt else {"token_ids": {"ids": request.prompt}}


def _option_fields(request: Request) -> dict[str, Any]:
    """Every sampling value is stated, since the model's own settings fill in an omitted one."""
    options: dict[str, Any] = {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0}
    options |= {"repetition_penalty": 1, "ignore_eos": True, **request.sampling}

    def pick(*names: str) -> dict[str, Any]:
        return {name: options.get(name) for name in names}

    constraint = {field: options[name] for name, field in _CONSTRAINTS.items() if name in options}
    return {
        **pick("temperature", "stream_interval"),
        "sampling": {
            **pick("top_k", "top_p", "min_p"),
            "num_sequences": request.n,
            "seed": request.seed,
        },
        "decoding": {
            **pick("presence_penalty", "frequency_penalty", "repetition_penalty"),
            "logit_bias": request.bias,
            "structured_output": constraint or None,
        },
        "stopping": {
            **pick("min_new_tokens", "stop_token_ids", "ignore_eos"),
            "max_new_tokens": request.tokens,
            "stop_strings": options.get("stop"),
        },
    }


def _response_options(request: Request) -> dict[str, Any]:
    top = {"top_n": request.top} if request.top else None
    options: dict[str, Any] = {"output_token_ids": True}
    if request.top is not None:
        named = request.token_ids_logprob
        candidates = {"token_ids": {"ids": named}} if named else top
        options |= {"output_logprobs": True, "output_candidates": candidates}
    if request.score_from is not None:
        options |= {"prompt_token_ids": True, "prompt_logprobs": True, "prompt_candidates": top}
    return options


def _is_preamble(message: Any) -> bool:
    return bool(message.HasField("prompt_info") and not message.HasField("outputs"))


def _frames(messages: list[Any], are_rows_named: bool) -> Iterator[Reply]:
    """A stream tells of its prompt in a message of its own, which goes with the next output."""
    prompt_tokens, scores = 0, Scores()
    for message in messages:
        if message.HasField("prompt_info"):
            prompt_tokens = message.prompt_info.num_prompt_tokens
            scores = _scores(message.prompt_info)
        if _is_preamble(message):
            continue
        output, ending = message.outputs, message.outputs.finish_info
        rows, arm = _rows(output.candidate_tokens), ending.WhichOneof("stop_reason")
        yield Reply(
            kind="complete" if output.HasField("finish_info") else "chunk",
            index=output.index,
            ids=list(output.token_ids),
            text=output.text,
            logprobs=Logprobs(
                ids=list(output.token_ids[: len(output.logprobs)]),
                values=list(output.logprobs),
                top_rows=[] if are_rows_named else rows,
                named_rows=rows if are_rows_named else [],
            ),
            scores=scores,
            prompt_tokens=prompt_tokens,
            completion_tokens=output.num_tokens,
            cached_tokens=ending.num_cached_tokens,
            finish_reason=_REASONS.get(ending.finish_reason, ""),
            matched=getattr(ending, arm) if arm else None,
        )
        scores = Scores()


def _with_totals(replies: list[Reply], messages: list[Any]) -> list[Reply]:
    """The last message has two counts: its own tokens for the chunk, and all for the complete."""
    outputs = (message.outputs for message in messages)
    totals = (
        each.finish_info.num_output_tokens for each in outputs if each.HasField("finish_info")
    )
    return [
        dataclasses.replace(reply, completion_tokens=next(totals))
        if reply.kind == "complete"
        else reply
        for reply in replies
    ]


def _scores(prompt: Any) -> Scores:
    """A position without a value has a logprob of 0 and the rank 0."""
    unranked = {position for position, rank in enumerate(prompt.ranks) if rank == 0}
    values = [
        None if position in unranked and value == 0 else value
        for position, value in enumerate(prompt.logprobs)
    ]
    return Scores(
        ids=list(prompt.token_ids), values=values, top_rows=_rows(prompt.candidate_tokens)
    )


def _rows(rows: Iterable[Any]) -> list[TopRow]:
    return [TopRow([t.id for t in row.tokens], [t.logprob for t in row.tokens]) for row in rows]
