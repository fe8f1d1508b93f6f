"""A caller's prompt and keywords, checked and with every default filled in.

SGLang's own servers check none of the ranges, and read some zeros as "unset".
"""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from sglang_scheduler import _checks
from sglang_scheduler.text._chat import Chat, read_messages
from sglang_scheduler.text._replies.choice import Reading
from sglang_scheduler.text._replies.table import check_parser
from sglang_scheduler.text._tools import read_tools

GREEDY_BELOW = 1e-6  # Both engines take a lower temperature than this as greedy.


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """A request's place in a session. `TurnOptions` describes the fields."""

    session_id: str
    after: str | None
    offset: int | None
    drop_previous_output: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One generation, in no protocol's terms. `GenerateOptions` describes most of the fields."""

    prompt: str | tuple[int, ...] | Chat
    stream: bool
    request_id: str
    decode: bool
    logprobs: bool = False
    n: int = 1
    max_new_tokens: int | None = 128
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    top_logprobs: int = 0
    token_ids_logprob: tuple[int, ...] = ()
    prompt_logprobs: bool = False
    prompt_logprobs_from: int = 0
    regex: str | None = None
    json_schema: str | None = None
    parse: Callable[[str], Any] | None = None  # This makes `Completion.parsed` of the text.
    ebnf: str | None = None
    structural_tag: str | None = None
    lora_id: str | None = None
    priority: int | None = None
    cache_salt: str | None = None
    images: tuple[bytes | str, ...] = ()
    hidden_states: bool = False
    routed_experts: bool = False
    routed_experts_from: int = 0
    input_embeds: list[list[float]] | None = None
    logit_processor: str | None = None
    require_reasoning: bool = False
    reading: Reading | None = None  # A chat has this once it is rendered.
    request_fields: Mapping[str, Any] | None = None
    metadata: tuple[tuple[str, str], ...] = ()
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    stream_interval: int | None = None
    custom_params: Mapping[str, Any] | None = None
    timeout_s: float | None = None
    turn: Turn | None = None

    @property
    def is_constrained(self) -> bool:
        return any(getattr(self, name) for name in _CONSTRAINTS)

    def uses(self, option: str) -> bool:
        """Return whether the caller asked for anything but the option's default."""
        value = getattr(self, option)
        if option == "priority":
            return bool(value)  # A request without a priority has priority 0.
        return bool(value != _DEFAULTS[option] and value != {})


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(Request)}


def parse_request(prompt: object, options: Mapping[str, object], *, stream: bool) -> Request:
    """Raise TypeError or ValueError, naming the keyword, for anything that cannot be sent."""
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if name not in _CHECKS:
            raise TypeError(_unknown_keyword(name))
        if value is not None or name not in _NONE_IS_DEFAULT:
            fields[name] = _CHECKS[name](name, value)

    if len(constraints := [name for name in _CONSTRAINTS if name in fields]) > 1:
        raise ValueError(f"{' and '.join(constraints)} cannot be combined")
    if "json_schema" in fields:
        fields["parse"] = getattr(options["json_schema"], "model_validate_json", json.loads)
    for name in ("prompt_logprobs", "routed_experts"):
        if f"{name}_from" in fields and not fields.setdefault(name, True):
            raise ValueError(f"{name}=False contradicts {name}_from")
    implying = [name for name in _IMPLY_LOGPROBS if fields.get(name)]
    if not fields.setdefault("logprobs", bool(implying)) and implying:
        raise ValueError(f"logprobs=False contradicts {implying[0]}")
    fields.setdefault("decode", isinstance(prompt, str | Chat) or "parse" in fields)
    # Our ids have one length, as upstream aborts every id that starts with the one it is given.
    fields.setdefault("request_id", os.urandom(16).hex())
    if isinstance(prompt, Set):
        raise TypeError("prompt must be a sequence of token ids, but a set has no order")
    if isinstance(prompt, str):
        _checks.unicode("prompt", prompt)
    elif not isinstance(prompt, Chat):
        prompt = _checks.token_ids("prompt", prompt)

    request = Request(prompt=prompt, stream=stream, **fields)
    if request.max_new_tokens is not None and request.min_new_tokens > request.max_new_tokens:
        raise ValueError(
            f"min_new_tokens must be at most max_new_tokens ({request.max_new_tokens}), "
            f"got {request.min_new_tokens}"
        )
    return request


def parse_chat(messages: object, options: Mapping[str, object], *, stream: bool) -> Request:
    rest = dict(options)
    try:
        tools = read_tools(rest.pop("tools", None), rest.pop("tool_choice", None))
        read, images = read_messages(messages)
    except RecursionError:
        raise ValueError("messages, tools or tool_choice is nested too deeply") from None
    variables = _checks.mapping("template_variables", rest.pop("template_variables", None) or {})
    if rest.get("images"):
        raise ValueError("a chat's images belong in its messages")
    if tools and (given := [name for name in _CONSTRAINTS if rest.get(name) is not None]):
        raise ValueError(f"{given[0]} cannot be combined with tools")
    if tools and rest.get("decode") is False:
        raise ValueError("decode=False cannot be combined with tools")
    if rest.get("reasoning_parser") is not None and rest.get("decode") is False:
        raise ValueError("decode=False cannot be combined with reasoning_parser")
    if (template := rest.pop("chat_template", None)) is not None:
        template = _checks.check_text("chat_template", template)
    if not isinstance(continues := rest.pop("continue_final_message", False), str):
        continues = _checks.flag("continue_final_message", continues)
    chat = Chat(
        messages=read,
        tools=tools,
        variables=variables,
        chat_template=template,
        continue_final_message=continues,
        tool_parser=check_parser("tool_parser", rest.pop("tool_parser", None)),
        reasoning_parser=check_parser("reasoning_parser", rest.pop("reasoning_parser", None)),
    )
    request = parse_request(chat, rest | {"images": images}, stream=stream)
    if tools and tools.schema:
        return dataclasses.replace(request, json_schema=_checks.json_text("tools", tools.schema))
    return request


def _unknown_keyword(name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, [*_CHECKS, *CHAT_ONLY], n=1)
    if name in CHAT_ONLY:
        return f"{name} is only for chats"
    return f"unknown keyword {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")


_CHECKS: Mapping[str, _checks.Check] = {
    # No server takes this many samples. The bound keeps a mistyped n from exhausting our memory.
    "n": _checks.integer(1, 1 << 16),
    "max_new_tokens": _checks.token_limit,
    "min_new_tokens": _checks.integer(0),
    "temperature": _checks.number(0, _checks.FLOAT32_MAX, "finite and at least 0"),
    "top_p": _checks.number(_checks.FLOAT32_MIN, 1, "in (0, 1]"),
    "top_k": _checks.top_k,
    "min_p": _checks.number(0, 1, "in [0, 1]"),
    "frequency_penalty": _checks.number(-2, 2, "in [-2, 2]"),
    "presence_penalty": _checks.number(-2, 2, "in [-2, 2]"),
    "repetition_penalty": _checks.number(_checks.FLOAT32_MIN, 2, "in (0, 2]"),
    "logit_bias": _checks.logit_bias,
    "seed": _checks.integer(0),
    "stop": _checks.stops,
    "stop_token_ids": _checks.token_ids,
    "ignore_eos": _checks.flag,
    "logprobs": _checks.flag,
    "top_logprobs": _checks.integer(0),
    "token_ids_logprob": _checks.token_ids,
    "prompt_logprobs": _checks.flag,
    "prompt_logprobs_from": _checks.integer(0),
    "regex": _checks.check_text,
    "json_schema": _checks.schema,
    "ebnf": _checks.check_text,
    "structural_tag": _checks.json_text,
    "lora_id": _checks.check_text,
    "priority": _checks.integer(-(2**31)),
    "cache_salt": _checks.check_text,
    "images": _checks.images,
    "hidden_states": _checks.flag,
    "routed_experts": _checks.flag,
    "routed_experts_from": _checks.integer(-1),
    "input_embeds": _checks.vectors,
    "logit_processor": _checks.check_text,
    "require_reasoning": _checks.flag,
    "request_fields": _checks.mapping,
    "metadata": _checks.metadata,
    "decode": _checks.flag,
    "skip_special_tokens": _checks.flag,
    "spaces_between_special_tokens": _checks.flag,
    "no_stop_trim": _checks.flag,
    "stream_interval": _checks.integer(1),
    "custom_params": _checks.struct,
    "request_id": _checks.check_text,
    "timeout_s": _checks.check_timeout,
}
_IMPLY_LOGPROBS = ("top_logprobs", "token_ids_logprob", "prompt_logprobs")
_CONSTRAINTS = ("regex", "json_schema", "ebnf", "structural_tag")
CHAT_ONLY = (
    "tools",
    "tool_choice",
    "template_variables",
    "chat_template",
    "continue_final_message",
    "tool_parser",
    "reasoning_parser",
)
_NONE_IS_DEFAULT = frozenset(
    {"logit_bias", "seed", "stop", "stop_token_ids", "token_ids_logprob", "decode"}
    | {"stream_interval", "custom_params", "request_id", "timeout_s", *_CONSTRAINTS}
    | {"prompt_logprobs_from", "lora_id", "priority", "cache_salt", "images", "input_embeds"}
    | {"logit_processor", "request_fields", "metadata", "routed_experts_from"}
)
