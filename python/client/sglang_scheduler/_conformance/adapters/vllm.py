"""The VllmEngine service, through which the smg gateway reaches vLLM."""

from typing import Any

from sglang_scheduler._conformance.adapters.dialect import Dialect
from sglang_scheduler._conformance.adapters.smg import FIELD_NAMES, SmgAdapter
from sglang_scheduler._conformance.requests import Request

_SAMPLING_NAMES = {
    "tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "ebnf_grammar": "grammar",
}


class VllmAdapter(SmgAdapter):
    stubs = "vllm.vllm_engine_pb2"
    dialect = Dialect(
        name="vllm",
        services=("vllm.grpc.engine.VllmEngine",),
        lacks=frozenset(
            {"partial_scoring", "token_ids_logprob", "stream_interval"}
            | {"echoed_request_id", "settings"}
        ),
        field_names=FIELD_NAMES | _SAMPLING_NAMES,
        validates_requests=True,
        ids_are_labels=True,
        reserved_tokens=0,
        refuses_zero_tokens=True,
        has_raw_logprobs=True,
        rows_open_with_chosen_token=True,
        names_matched_eos=False,
        ignore_eos_disables_stop_tokens=False,
        chunks_count_running_total=False,
    )

    def _accepts_temperature_zero(self, request: Request) -> bool:
        """vLLM refuses to draw several greedy samples."""
        return request.n <= 1

    def _option_fields(self, request: Request, params: dict[str, Any]) -> dict[str, Any]:
        params |= {"tokens": request.tokens, "logit_bias": request.bias, "seed": request.seed}
        params |= {"top_k": max(params["top_k"], 0), "logprobs": request.top}
        if request.score_from is not None:
            params["prompt_logprobs"] = request.top or 0
        params = {_SAMPLING_NAMES.get(name, name): value for name, value in params.items()}
        return {"sampling_params": params, "stream": request.stream}

    def abort(self, request_id: str) -> None:
        self._unary("Abort", self._pb.AbortRequest(request_ids=[request_id]))
