"""What SGLang's own engine would die of, hang on or ignore, and how to read its reports.

Its gRPC servers hand a request to the scheduler unchecked, and one error there ends the process.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sglang_scheduler._input.request import GREEDY_BELOW, Request, Turn
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler.errors import ServerError
from sglang_scheduler.info import ModelInfo

# Beyond these a logit becomes infinite in float32, and the draw fails.
_MAX_SCALED_BIAS, _MIN_REPETITION_PENALTY = 1e38, 1e-20
_SAMPLING = (
    *("max_new_tokens", "min_new_tokens", "ignore_eos", "stream_interval"),
    *("temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim"),
)
_OVER_BUDGET = "Requested token count exceeds"
_RESERVED_ID = "HEALTH_CHECK"
_RANDOM_ID = re.compile(r"[0-9a-f]{32}")
_PRINTED_ADAPTER = re.compile(r"LoRARef\(lora_id=(\w+), lora_name=(.*?), lora_path=")
# The engine runs these as embedding models, though without --is-embedding it does not say so.
_POOLING = re.compile(
    r"Classification|Reward|Embedding|Bidirectional|^Contriever$"
    r"|^(Mistral|Qwen3|CLIP|Bert|XLMRoberta)Model$"
)
_DEFAULT_LABELS = {0: "LABEL_0", 1: "LABEL_1"}  # transformers gives every model these.


def check(dialect: Dialect, request: Request) -> None:
    """Refuse what no such engine survives, however it was started."""
    if request.request_id.startswith(_RESERVED_ID):
        raise dialect.refusal(f"a request_id that starts with {_RESERVED_ID}: it may be dropped")
    if request.min_new_tokens > 1 and request.is_constrained:
        raise dialect.refusal(
            "min_new_tokens above 1 with a constraint: the engine dies if they leave no token"
        )
    temperature = request.temperature if request.temperature >= GREEDY_BELOW else 1
    if request.logit_bias and max(request.logit_bias.values()) / temperature > _MAX_SCALED_BIAS:
        raise dialect.refusal("so large a logit_bias: the engine dies of an infinite logit")
    if request.repetition_penalty < _MIN_REPETITION_PENALTY:
        raise dialect.refusal("so small a repetition_penalty: the engine dies of an infinite logit")


def sampling_fields(request: Request) -> dict[str, Any]:
    """Return the sampling parameters that each of the engine's services takes in the same form."""
    fields = {name: getattr(request, name) for name in _SAMPLING}
    return fields | {"logit_bias": {str(i): bias for i, bias in (request.logit_bias or {}).items()}}


def without_limit(request: Request, refusal: ServerError) -> Request | None:
    """Other servers lower a limit to what fits. SGLang's own refuse it, once they know the text."""
    if request.max_new_tokens and _OVER_BUDGET in refusal.message:
        return dataclasses.replace(request, max_new_tokens=None)
    return None


def options_that_depend_on_flags(request: Request) -> Iterator[str]:
    if request.lora_id:
        yield "lora_id"
    if request.min_new_tokens:
        yield "min_new_tokens"
    if request.require_reasoning and request.is_constrained:
        yield "require_reasoning"
    if "disaggregated_params" in (request.request_fields or ()):
        yield "disaggregated_params"


def lacking(server_args: Mapping[str, Any]) -> dict[str, str]:
    """Say why the engine's flags rule out each such option. A flag that is not listed does not."""
    reasons = {}
    if server_args.get("skip_tokenizer_init"):
        reasons["min_new_tokens"] = "it was started with --skip-tokenizer-init"
    if not server_args.get("reasoning_parser", True):
        reasons["require_reasoning"] = "it was started without --reasoning-parser"
    if server_args.get("disaggregation_mode") == "null":
        reasons["disaggregated_params"] = "it was started without --disaggregation-mode"
    return reasons


def adapter_ids(server_args: Mapping[str, Any]) -> dict[str, str] | None:
    """Map each adapter's name and id to the id, or return None if the server does not list them."""
    if "enable_lora" not in server_args:
        return None
    ids: dict[str, str] = {}
    listed = server_args.get("lora_paths") if server_args["enable_lora"] is not False else None
    for entry in listed if isinstance(listed, list) else ():
        # A release lists the engine's record of an adapter either whole or printed.
        if isinstance(entry, dict) and "lora_id" in entry:
            lora_id, name = str(entry["lora_id"]), str(entry.get("lora_name"))
        elif printed := _PRINTED_ADAPTER.match(str(entry)):
            lora_id, name = printed[1], printed[2]
        else:
            return None
        ids[name] = ids[lora_id] = lora_id
    return ids


def ids_to_abort(request: Request) -> list[str]:
    """Return prefixes of the engine's names for a stream's samples, as narrow as can be.

    Sample i of several is "<id>-<i>", so ten prefixes cover any number. A lone sample has the id
    itself, which may be the start of another request's unless it is one of our random ones.
    """
    if request.n > 1:
        return [f"{request.request_id}-{digit}" for digit in range(min(request.n, 10))]
    return [request.request_id] if _RANDOM_ID.fullmatch(request.request_id) else []


def corrected_model(model: ModelInfo) -> ModelInfo:
    """Put right the fields that the engine leaves at a default."""
    names = model.architectures
    generates = model.is_generation and not any(map(_POOLING.search, names))
    may_classify = not names or any("Classification" in name for name in names)
    if generates or (model.labels == _DEFAULT_LABELS and not may_classify):
        model = dataclasses.replace(model, labels={}, num_labels=0)
    name = model.served_model_name or model.model_path
    return dataclasses.replace(model, is_generation=generates, served_model_name=name)


def opening(session_id: str, idle_timeout_s: float | None) -> dict[str, Any]:
    """Return the fields that open a session. The engine requires a capacity, and never reads it."""
    return {"capacity_of_str_len": 0, "session_id": session_id, "timeout": idle_timeout_s}


def session_params(turn: Turn) -> dict[str, Any]:
    return {
        "id": turn.session_id,
        "rid": turn.after,
        "offset": turn.offset,
        "drop_previous_output": turn.drop_previous_output,
    }
