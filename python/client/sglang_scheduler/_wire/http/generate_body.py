"""A request as the body of /generate."""

import itertools
from typing import Any

from sglang_scheduler._checks import shown
from sglang_scheduler._input.request import Request
from sglang_scheduler._wire import sglang_engine
from sglang_scheduler._wire.http.calls import encode
from sglang_scheduler._wire.images import image_url
from sglang_scheduler.types import Prompt

_LOWEST_BIAS = -1e30  # JSON cannot hold -inf, and SGLang takes nothing below this.


def generate_body(request: Request, prompt: Prompt, *, reads_text: bool) -> dict[str, Any]:
    body: dict[str, Any] = {"rid": request.request_id, "stream": request.stream}
    body |= _input(request, prompt)
    body["sampling_params"] = _sampling_params(request)
    if request.prompt_logprobs:
        body["logprob_start_len"] = max(request.prompt_logprobs_from - 1, 0)
    has_unknown_ids = isinstance(prompt, str) or bool(request.images)
    if_given = {
        "return_logprob": request.logprobs,
        "return_text_in_logprobs": request.logprobs and reads_text,
        "return_prompt_token_ids": request.prompt_logprobs and has_unknown_ids,
        "top_logprobs_num": request.top_logprobs,
        "token_ids_logprob": request.token_ids_logprob,
        "image_data": list(map(image_url, request.images)),
        "lora_path": request.lora_id,
        "priority": request.priority,
        "cache_salt": request.cache_salt,
        "return_hidden_states": request.hidden_states,
        "return_routed_experts": request.routed_experts,
        "routed_experts_start_len": request.routed_experts_from,
        "custom_logit_processor": request.logit_processor,
        "require_reasoning": request.require_reasoning,
        "session_params": request.turn and sglang_engine.session_params(request.turn),
    }
    body |= {name: value for name, value in if_given.items() if value}
    return body | _checked_json("request_fields", request.request_fields or {})


def _input(request: Request, prompt: Prompt) -> dict[str, Any]:
    if (vectors := request.input_embeds) is None:
        return {"text": prompt} if isinstance(prompt, str) else {"input_ids": list(prompt)}
    if len(vectors) != len(prompt):  # The caller has flattened them.
        values, width = iter(vectors[0]), len(vectors[0]) // len(prompt)
        vectors = [list(itertools.islice(values, width)) for _ in prompt]
    return _checked_json("input_embeds", {"input_embeds": vectors})


def _sampling_params(request: Request) -> dict[str, Any]:
    """Each default is written, as the server may prefer others. A null limit is no limit."""
    params = sglang_engine.sampling_fields(request)
    params |= {
        "logit_bias": {i: max(b, _LOWEST_BIAS) for i, b in params["logit_bias"].items()} or None,
        "sampling_seed": request.seed,
        "stop": request.stop or None,
        "stop_token_ids": request.stop_token_ids or None,
        "regex": request.regex,
        "json_schema": request.json_schema,
        "ebnf": request.ebnf,
        "structural_tag": request.structural_tag,
        "custom_params": _checked_json("custom_params", request.custom_params or {}) or None,
    }
    given = {name: value for name, value in params.items() if value is not None}
    return given | {"max_new_tokens": request.max_new_tokens}


def _checked_json(name: str, values: Any) -> dict[str, Any]:
    try:
        if values := dict(values):
            encode(values)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{name} must hold JSON, got {shown(values)}") from error
    return dict(values)
