"""One request, spelt for each protocol. Replies need no adapter: their field names agree."""

import importlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.struct_pb2 import Struct, Value

from sglang_scheduler._conformance.verdicts import Skipped
from sglang_scheduler._wire.dialects import VLLM_SERVICE, Dialect

# Low ids are in every vocabulary, and these are past the special tokens of most.
PROMPT = (72, 101, 108, 109, 111, 44, 87, 98)

_VLLM_NAMES = {"min_new_tokens": "min_tokens", "ebnf_grammar": "grammar"}


def new_id() -> str:
    """SGLang aborts by prefix, so no other request's id may begin with this."""
    return f"check-{secrets.token_hex(16)}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Ask:
    """A Generate request. By default it is greedy and runs to its limit."""

    prompt: Sequence[int] = PROMPT
    tokens: int | None = 4
    n: int = 1
    stream: bool = False
    top: int | None = None
    """Entries in a top row. None asks for no output logprobs."""
    score_from: int | None = None
    token_ids_logprob: Sequence[int] = ()
    bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    request_id: str = field(default_factory=new_id)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Other SamplingParams by SGLang's names, sent as they are."""


class Wire:
    def __init__(self, revision: Dialect) -> None:
        self.revision = revision
        self.is_vllm = revision.service == VLLM_SERVICE
        package = "sglang_scheduler.proto." + revision.name.replace("-", "_").replace(".", "_")
        module = "vllm_engine_pb2" if self.is_vllm else "sglang_scheduler_pb2"
        self.pb: Any = importlib.import_module(f"{package}.{module}")

    def generate(self, ask: Ask) -> Any:
        params: dict[str, Any] = {"n": ask.n, "ignore_eos": True, "skip_special_tokens": True}
        params |= {"temperature": 0, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
        # rc2 reads temperature 0 as 1, and vLLM refuses it for several samples.
        needs_top_k = self.revision.has_early_sampling or (self.is_vllm and ask.n > 1)
        if needs_top_k and "temperature" not in ask.sampling:
            params |= {"temperature": 1, "top_k": 1}
        params |= ask.sampling
        own = _vllm_fields(ask, params) if self.is_vllm else _sglang_fields(ask, params)
        tokenized = {"input_ids": ask.prompt}
        return self.pb.GenerateRequest(
            request_id=ask.request_id, tokenized=tokenized, stream=ask.stream, **own
        )

    def abort(self, request_id: str) -> Any:
        if self.is_vllm:
            return self.pb.AbortRequest(request_ids=[request_id])
        return self.pb.AbortRequest(request_id=request_id)

    def health(self) -> Any:
        if self.revision.has_early_sampling:
            return self.pb.HealthCheckRequest(tokenized={"input_ids": PROMPT})
        return self.pb.HealthCheckRequest()

    def message(self, name: str) -> Any:
        if not hasattr(self.pb, name):
            rpc = name.removesuffix("Response")
            raise Skipped(f"the {self.revision.name} protocol has no {rpc}")
        return getattr(self.pb, name)


def _sglang_fields(ask: Ask, params: dict[str, Any]) -> dict[str, Any]:
    params["max_new_tokens"] = ask.tokens
    params["logit_bias"] = {str(token): bias for token, bias in ask.bias.items()}
    if ask.seed is not None:
        # Older protobuf runtimes do not make a Struct of a plain dict.
        params["custom_params"] = Struct(fields={"sampling_seed": Value(number_value=ask.seed)})
    return {
        "sampling_params": params,
        "return_logprob": ask.top is not None or ask.score_from is not None,
        "logprob_start_len": -1 if ask.score_from is None else ask.score_from,
        "top_logprobs_num": ask.top or 0,
        "token_ids_logprob": ask.token_ids_logprob,
    }


def _vllm_fields(ask: Ask, params: dict[str, Any]) -> dict[str, Any]:
    if ask.score_from or ask.token_ids_logprob or "stream_interval" in params:
        raise Skipped("the vllm protocol has no field for this")
    params = {_VLLM_NAMES.get(name, name): value for name, value in params.items()}
    params |= {"max_tokens": ask.tokens, "logit_bias": ask.bias, "seed": ask.seed}
    params |= {"top_k": max(params["top_k"], 0), "logprobs": ask.top}
    if ask.score_from is not None:
        params["prompt_logprobs"] = ask.top or 0
    return {"sampling_params": params}
