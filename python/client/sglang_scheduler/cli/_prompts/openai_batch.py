"""Translates a line of OpenAI's batch format into the client's keywords."""

from typing import Any

from sglang_scheduler._checks import shown
from sglang_scheduler.cli._prompts.names import Choice, option_types

_CHAT, _COMPLETION = "/v1/chat/completions", "/v1/completions"
_RENAMED = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "chat_template_kwargs": "template_variables",
}
# These say who asks and who answers, and a worker has one model. OpenAI's `metadata` is not gRPC's.
_LABELS = (
    *("model", "user", "metadata", "store"),
    *("service_tier", "safety_identifier", "prompt_cache_key"),
)
# These values ask for what happens anyway, and any other is refused.
_ONLY = {"stream": False, "echo": False, "best_of": 1, "suffix": "", "parallel_tool_calls": True}


def is_request(fields: dict[str, Any]) -> bool:
    return "body" in fields and ("custom_id" in fields or {"method", "url"} <= fields.keys())


def translate(fields: dict[str, Any], choice: Choice) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the line in `batch`'s own format, and its fields that are not sent."""
    unsent = dict(fields)
    body, method, url = unsent.pop("body"), unsent.pop("method", None), unsent.pop("url", None)
    if not isinstance(body, dict):
        raise ValueError(f"body must be an object, got {shown(body)}")
    if method not in (None, "POST"):
        raise ValueError(f"method must be POST, got {shown(method)}")
    if url == "/chat/completions":  # Azure's batches have no version.
        url = _CHAT
    if url in ("/v1/embeddings", "/embeddings"):
        raise ValueError("it asks for embeddings, which only the command `embed` gives")
    if url not in (None, _CHAT, _COMPLETION):
        raise ValueError(f"url must be {_CHAT} or {_COMPLETION}, got {shown(url)}")
    is_chat = url == _CHAT if url else "messages" in body
    prompt = "messages" if is_chat else "prompt"
    if body.get(prompt) is None:
        raise ValueError(f"body.{prompt} is missing")
    request = {prompt: body[prompt] if is_chat else _one_prompt(body[prompt])}
    for name, value in body.items():
        if name == prompt or value is None:
            continue
        if name in _LABELS or choice.ignores(name):
            unsent[f"body.{name}"] = value
        elif name != "parallel_tool_calls" or body.get("tools"):
            for option, setting in _options(name, value, is_chat=is_chat).items():
                if option in request and request[option] != setting:
                    raise ValueError(f"body.{name} contradicts another field that sets {option}")
                request[option] = setting
    return request, unsent


def _one_prompt(prompt: Any) -> Any:
    match prompt:
        case [str() | list() as only]:
            return only
        case [str() | list(), *_]:
            raise ValueError("body.prompt holds several prompts; give each a line of its own")
    return prompt


def _options(name: str, value: Any, *, is_chat: bool) -> dict[str, Any]:
    if name in _ONLY:
        if value != _ONLY[name]:
            raise ValueError(f"body.{name} cannot be {shown(value)} here")
        return {}
    if name == "response_format":
        return _constraint(value)
    if name == "logprobs" and not is_chat and not isinstance(value, bool):
        return {"logprobs": True, "top_logprobs": value}
    if name in _RENAMED or name in option_types():
        return {_RENAMED.get(name, name): value}
    raise ValueError(
        f"{shown(name)} in the body cannot be honoured. To go on without it, use --ignore-column"
    )


def _constraint(response_format: Any) -> dict[str, Any]:
    match response_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise ValueError("body.response_format must be text, json_object, or json_schema with a schema")
