"""SGLang's HTTP API."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from grpc import StatusCode

from sglang_scheduler._conformance.adapters.dialect import Dialect
from sglang_scheduler._conformance.adapters.frames import replies_of
from sglang_scheduler._conformance.adapters.interface import Adapter
from sglang_scheduler._conformance.calls import Call, HttpRpc, only_message
from sglang_scheduler._conformance.replies import (
    Answer,
    Embedding,
    Load,
    Logprobs,
    ModelInfo,
    Reply,
    Scores,
    ServerInfo,
    TopRow,
)
from sglang_scheduler._conformance.requests import Request

_T = TypeVar("_T")
_BAD_REQUEST = 400


class HttpAdapter(Adapter):
    dialect = Dialect(
        name="sglang-http",
        services=(),
        lacks=frozenset(
            {
                *("eos_token_ids", "uptime_s", "keepalive_pings"),
                *("zero_defaults", "item_refusals", "required_request_id"),
            }
        ),
        risky=frozenset({"seed", "unknown_token"}),
        carries_text=True,
        takes_batches=True,
        field_names={
            "prompt": "input_ids",
            "tokens": "max_new_tokens",
            "seed": "sampling_seed",
            "ids": "output_ids",
            "input_limit": "max_req_input_len",
            "settings": "/server_info",
            "unknown_token": "a token outside the vocabulary",
            "zero_defaults": "rule that a zero means the default",
            "item_refusals": "refusal of one item of a batch",
            "required_request_id": "need of a request id",
            "uptime_s": "uptime",
            "keepalive_pings": "keepalive pings",
        },
        validates_requests=True,
        samples_have_own_ids=True,
        reserved_tokens=6,
        refuses_excess_tokens=True,
        refuses_zero_tokens=False,
        has_raw_logprobs=False,
        rows_open_with_chosen_token=False,
        names_matched_eos=True,
        ignore_eos_disables_stop_tokens=True,
        chunks_count_running_total=True,
    )

    @functools.cached_property
    def _server(self) -> dict[str, Any]:
        return self._ask("/server_info", None, dict).result()

    def probe(self) -> Call[Any]:
        return self._ask("/model_info", None, dict)

    def generate(self, request: Request, timeout_s: float | None = None) -> Call[list[Reply]]:
        body = {"stream": request.stream, "sampling_params": _sampling_params(request)}
        body |= _prompt_fields(request) | _logprob_fields(request)
        if request.padding_bytes:
            body["padding"] = "x" * request.padding_bytes  # An unknown field is passed over.
        is_cumulative = not self._server.get("incremental_streaming_output")

        def translate(messages: list[Any]) -> list[Reply]:
            if not request.stream and isinstance(messages[0], list):
                # The samples of an unstreamed reply are known by their places.
                messages = [{"index": at} | each for at, each in enumerate(messages[0])]
            frames = map(_frame, messages)
            return replies_of(frames, is_streamed=request.stream, is_cumulative=is_cumulative)

        rpc = HttpRpc("/generate", body, translate, error_in=_error, blames_request=_is_refusal)
        return self._channel.start_http(rpc, timeout_s)

    def abort(self, request_id: str) -> None:
        self._tell("/abort_request", {"rid": request_id}).expect_success()

    def embed(self, ids: Sequence[int]) -> Call[list[Embedding]]:
        def read(reply: Any) -> list[Embedding]:
            values, tokens = list(reply["embedding"]), reply["meta_info"]["prompt_tokens"]
            return [Embedding(values=values, dimensions=len(values), prompt_tokens=tokens)]

        return self._ask("/encode", {"input_ids": list(ids)}, read)

    def health(self) -> Answer:
        call = self._tell("/health", None)
        return Answer(call.error() is None, call.error() or "")

    def standard_health(self, service: str) -> int:
        raise self.dialect.lacking("grpc.health.v1")

    def model_info(self) -> ModelInfo:
        reply, server = self.probe().result(), self._server
        preferred = reply.get("preferred_sampling_params") or ""
        return ModelInfo(
            name=reply.get("served_model_name") or reply.get("model_path") or "",
            generates=reply["is_generation"],
            input_limit=int(server.get("max_req_input_len") or 0),
            # The setting is null unless a flag gave it, and the list of models has the real one.
            context_length=server.get("context_length") or self._listed_context(),
            json_fields={
                "preferred_sampling_params": (
                    preferred if isinstance(preferred, str) else json.dumps(preferred)
                )
            },
        )

    def server_info(self) -> ServerInfo:
        texts = {name: value for name, value in self._server.items() if isinstance(value, str)}
        shown = {name: text for name, text in texts.items() if text != "<redacted>"}
        return ServerInfo(kind="", uptime_s=0, active_requests=0, settings=shown)

    def loads(self) -> list[Load]:
        return self._ask("/v1/loads", None, lambda reply: list(map(_load, reply["loads"]))).result()

    def flush_cache(self) -> Answer:
        call = self._tell("/flush_cache", {}).drain()
        if call.code is not StatusCode.INVALID_ARGUMENT:
            call.expect_success()
        return Answer(call.code is StatusCode.OK, call.text())

    def detokenize(self, ids: Sequence[int]) -> str:
        return str(self._ask("/detokenize", {"tokens": list(ids)}, dict).result()["text"])

    def truncates_prompts(self) -> bool:
        return bool(self._server.get("allow_auto_truncate"))

    def has_tokenizer(self) -> bool:
        return not self._server.get("skip_tokenizer_init")

    def _listed_context(self) -> int:
        call = self._ask("/v1/models", None, lambda reply: int(reply["data"][0]["max_model_len"]))
        return call.result()

    def _ask(
        self, path: str, body: Mapping[str, Any] | None, read: Callable[[Any], _T]
    ) -> Call[_T]:
        """Start a call whose answer is one JSON value."""
        rpc = HttpRpc(path, body, lambda messages: read(only_message(path, messages)))
        return self._channel.start_http(rpc)

    def _tell(self, path: str, body: Mapping[str, Any] | None) -> Call[Any]:
        """Start a call whose status says everything."""
        return self._channel.start_http(HttpRpc(path, body, list, parse=bytes))


def _prompt_fields(request: Request) -> dict[str, Any]:
    if request.batch:
        ids = [f"{request.request_id}-{index}" for index in range(len(request.batch))]
        return {"rid": ids, "input_ids": list(map(list, request.batch))}
    fields: dict[str, Any] = {"rid": request.request_id}
    if request.text is not None:
        fields["text"] = request.text
    elif not request.omits_prompt:
        fields["input_ids"] = list(request.prompt)
    return fields


def _sampling_params(request: Request) -> dict[str, Any]:
    params: dict[str, Any] = {"n": request.n, "ignore_eos": True, "skip_special_tokens": True}
    params |= {"temperature": 0, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
    params |= {"max_new_tokens": request.tokens, **request.sampling}
    if request.seed is not None:
        params["sampling_seed"] = request.seed
    if request.bias:
        params["logit_bias"] = {str(token): bias for token, bias in request.bias.items()}
    if "ebnf_grammar" in params:
        params["ebnf"] = params.pop("ebnf_grammar")
    return params


def _logprob_fields(request: Request) -> dict[str, Any]:
    if request.top is None and request.score_from is None:
        return {}
    return {
        "return_logprob": True,
        "logprob_start_len": -1 if request.score_from is None else request.score_from,
        "top_logprobs_num": request.top or 0,
        "token_ids_logprob": list(request.token_ids_logprob) or None,
    }


def _member(value: Any, *names: str) -> Any:
    """Look into a message that may have any shape."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _fault(message: Any) -> Any:
    """A stream tells of a fault in an event of its own, or by an abort that has a status."""
    ending = _member(message, "meta_info", "finish_reason")
    return ending if _member(ending, "status_code") else _member(message, "error")


def _error(message: Any) -> str | None:
    return None if (fault := _fault(message)) is None else json.dumps(fault)


def _is_refusal(message: Any) -> bool:
    fault = _fault(message)
    code = _member(fault, "status_code") or _member(fault, "code") or _BAD_REQUEST
    return fault is not None and bool(code == _BAD_REQUEST)


def _frame(message: Any) -> Reply:
    meta = message["meta_info"]
    ending = meta["finish_reason"] or {}
    output, prompt = (meta.get(f"{side}_token_logprobs") or [] for side in ("output", "input"))
    return Reply(
        kind="complete" if ending else "chunk",
        request_id=meta["id"],
        index=int(message.get("index", 0)),
        ids=list(map(int, message["output_ids"])),
        text=str(message.get("text") or ""),
        logprobs=Logprobs(
            ids=[int(entry[1]) for entry in output],
            values=[float(entry[0]) for entry in output if entry[0] is not None],
            top_rows=_rows(meta.get("output_top_logprobs")),
            named_rows=_rows(meta.get("output_token_ids_logprobs")),
        ),
        scores=Scores(
            ids=[int(entry[1]) for entry in prompt],
            values=[None if entry[0] is None else float(entry[0]) for entry in prompt],
            top_rows=_rows(meta.get("input_top_logprobs")),
        ),
        # A request that was aborted while it waited has only some of the counts.
        prompt_tokens=int(meta.get("prompt_tokens", 0)),
        completion_tokens=int(meta.get("completion_tokens", 0)),
        cached_tokens=int(meta.get("cached_tokens", 0)),
        finish_reason=ending.get("type", ""),
        matched=ending.get("matched"),
    )


def _rows(rows: Any) -> list[TopRow]:
    """JSON has no infinity, so a token that was ruled out has null."""
    entries = (row or [] for row in rows or [])
    return [
        TopRow([int(e[1]) for e in row], [-math.inf if e[0] is None else float(e[0]) for e in row])
        for row in entries
    ]


def _load(rank: Any) -> Load:
    running, waiting = int(rank["num_running_reqs"]), int(rank["num_waiting_reqs"])
    total = int(rank.get("num_total_reqs", running + waiting))
    usage = float(rank["token_usage"])
    return Load(running=running, waiting=waiting, total_requests=total, token_usage=usage)
