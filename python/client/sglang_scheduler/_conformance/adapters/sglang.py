"""SGLang's SglangScheduler service, in this project's superset and in three earlier revisions."""

import dataclasses
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Struct, Value

from sglang_scheduler._conformance.adapters.dialect import Dialect
from sglang_scheduler._conformance.adapters.smg import FIELD_NAMES, SmgAdapter
from sglang_scheduler._conformance.requests import PROMPT, Request


class SupersetAdapter(SmgAdapter):
    """Speaks `sglang`. Each earlier revision is a subclass that states how it differs."""

    stubs = "sglang.sglang_scheduler_pb2"
    dialect = Dialect(
        name="sglang",
        services=("sglang.grpc.scheduler.SglangScheduler",),
        field_names={**FIELD_NAMES, "tokens": "max_new_tokens"},
        validates_requests=True,
        reserved_tokens=5,
        refuses_zero_tokens=False,
        has_raw_logprobs=False,
        rows_open_with_chosen_token=False,
        names_matched_eos=True,
        ignore_eos_disables_stop_tokens=True,
        chunks_count_running_total=True,
    )

    def _option_fields(self, request: Request, params: dict[str, Any]) -> dict[str, Any]:
        params["max_new_tokens"] = request.tokens
        params["logit_bias"] = {str(token): bias for token, bias in request.bias.items()}
        if request.seed is not None:
            # Older protobuf runtimes do not make a Struct of a plain dict.
            seed = Value(number_value=request.seed)
            params["custom_params"] = Struct(fields={"sampling_seed": seed})
        return {
            "sampling_params": params,
            "stream": request.stream,
            "return_logprob": request.top is not None or request.score_from is not None,
            "logprob_start_len": -1 if request.score_from is None else request.score_from,
            "top_logprobs_num": request.top or 0,
            "token_ids_logprob": request.token_ids_logprob,
        }

    def abort(self, request_id: str) -> bool:
        return bool(self._unary("Abort", self._pb.AbortRequest(request_id=request_id)).success)

    def takes_seed(self) -> bool:
        """The schema has no seed, so a server that takes one lists it as an extension."""
        if not super().takes_seed():
            return False
        return "sampling_seed" in str(self._unary("GetServerInfo", Empty()).scheduler_info)

    def truncates_prompts(self) -> bool:
        return self._is_launched_with("allow_auto_truncate")

    def has_tokenizer(self) -> bool:
        return not self._is_launched_with("skip_tokenizer_init")

    def _is_launched_with(self, flag: str) -> bool:
        flags = self._unary("GetServerInfo", Empty()).server_args.fields
        return flag in flags and bool(flags[flag].bool_value)


class SmgReleaseAdapter(SupersetAdapter):
    stubs = "sglang_smg.sglang_scheduler_pb2"
    dialect = dataclasses.replace(
        SupersetAdapter.dialect,
        name="sglang-smg",
        lacks=frozenset({"seed"}),
        validates_requests=False,
        has_placeholder_eos=True,
    )


class Release056Adapter(SupersetAdapter):
    stubs = "sglang_0_5_6.sglang_scheduler_pb2"
    dialect = dataclasses.replace(
        SmgReleaseAdapter.dialect,
        name="sglang-0.5.6",
        lacks=frozenset({"seed", "token_ids_logprob"}),
    )


class Release053rc2Adapter(SupersetAdapter):
    stubs = "sglang_0_5_3rc2.sglang_scheduler_pb2"
    dialect = dataclasses.replace(Release056Adapter.dialect, name="sglang-0.5.3rc2")

    def _accepts_temperature_zero(self, request: Request) -> bool:
        """This revision takes a zero for "unset", and so samples at temperature 1."""
        return False

    def _health_request(self) -> Message:
        """This revision's health check generates from a prompt that the caller gives."""
        request: Message = self._pb.HealthCheckRequest(tokenized={"input_ids": PROMPT})
        return request
