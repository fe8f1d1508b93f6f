"""A chat request's messages, tools and template variables, as SGLang hands them to a template."""

from dataclasses import replace
from typing import Any

from sglang_scheduler.text._chat import read_messages
from sglang_scheduler.text._tools import Tools, read_tools

from ...worker import checks, limits
from ...worker.errors import invalid, quote
from ..encoding import encode
from ..errors import Malformed
from ..fields import Fields, typed

Message = dict[str, Any]

_ROLES = ("user", "system", "assistant", "tool", "function", "developer", "latest_reminder", "root")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max")
_TEXT_KEYS = ("tool_call_id", "name", "phase", "reasoning_content")
_IMAGE_OPTIONS = ("max_dynamic_patch", "min_dynamic_patch", "max_long_side_pixel")


def messages_of(body: Fields) -> tuple[list[Message], list[str]]:
    """Return the messages with a bare part for each image, and the images' URLs."""
    if not body.need("messages", list):
        raise invalid("messages", "must not be empty")
    given = [_message(each) for each in _objects(body, "messages")]
    try:
        messages, images = read_messages(given)
        _check_size("messages", messages)
    except (ValueError, RecursionError) as error:  # A call's arguments are JSON inside a string.
        raise invalid("messages", str(error)) from None
    return messages, [str(image) for image in images]


def functions_of(body: Fields) -> list[dict[str, Any]]:
    """Return the tools' functions. A template shows them as JSON, so keys keep their order."""
    functions = []
    for tool in _objects(body, "tools"):
        checks.one_of(tool.path("type"), tool.get("type", str, "function"), ["function"])
        function = tool.inner("function")
        for each in (tool, function):
            each.refuse("defer_loading")
        known: dict[str, Any] = {
            "description": function.get("description", str, None),
            "name": function.need("name", str),
            "parameters": function.get("parameters", dict, None),
        }
        if function.has("strict"):
            known["strict"] = function.need("strict", bool)
        functions.append({key: known[key] for key in [*function.values, *known] if key in known})
    _check_size("tools", functions)
    return functions


def tools_of(body: Fields, functions: list[dict[str, Any]], choice: object) -> Tools | None:
    """Return what the model is offered under a `tool_choice`."""
    if isinstance(choice, dict):  # The template then sees only that tool.
        name = Fields(choice, "tool_choice.").inner("function").need("name", str)
        if not (functions := [each for each in functions if each["name"] == name]):
            raise invalid("tool_choice", f"no tool is called {quote(name)}")
        choice = {"name": name}
    elif choice not in (None, "auto", "required", "none"):
        raise invalid("tool_choice", "must be auto, required, none or a function", Malformed)
    try:
        tools = read_tools(functions, choice)
    except (ValueError, TypeError) as error:
        raise invalid("tools", str(error)) from None
    if tools and tools.schema and not body.get("parallel_tool_calls", bool, True):
        return replace(tools, schema=tools.schema | {"maxItems": 1}, may_call_several=False)
    return tools


def variables_of(body: Fields) -> dict[str, Any]:
    """Return the template's variables, with what the several switches for thinking ask for."""
    given = body.inner("chat_template_kwargs")
    given.refuse("chat_template", "messages", "tools")
    _check_size("chat_template_kwargs", given.values)
    reasoning, thinking = body.inner("reasoning"), body.inner("thinking")
    reasoning.refuse("max_tokens", "exclude")
    thinking.refuse("budget_tokens")
    stated = [(thinking, "effort"), (reasoning, "effort"), (body, "reasoning_effort")]
    effort = next((_effort(fields, name) for fields, name in stated if fields.has(name)), None)
    variables: dict[str, Any] = {} if effort is None else {"reasoning_effort": effort}
    thinks: bool | None = None
    if thinking.has("type"):
        thinks = thinking.need("type", str) != "disabled"
    elif effort is not None:
        thinks = effort != "none"
    elif body.has("thinking") or reasoning.has("enabled"):
        thinks = reasoning.get("enabled", bool, True)
    if thinks is not None:
        variables |= {"thinking": thinks, "enable_thinking": thinks}
    return variables | dict(given.values)


def _effort(fields: Fields, name: str) -> str | float:
    value, path = fields.values[name], fields.path(name)
    if isinstance(value, str):
        return checks.one_of(path, "none" if value == "off" else value, _EFFORTS)
    return checks.number(path, typed(path, value, float), 0, 0.99)


def _objects(fields: Fields, name: str) -> list[Fields]:
    items = enumerate(fields.list_of(name, dict))
    return [Fields(item, f"{fields.path(name)}[{place}].") for place, item in items]


def _check_size(field: str, value: object) -> None:
    checks.count(field, len(encode(value)), limits.FIELD_BYTES, "bytes")


def _message(given: Fields) -> Message:
    if (role := given.need("role", str).lower()) not in _ROLES:
        raise invalid(given.path("role"), f"must be one of {', '.join(_ROLES)}", Malformed)
    given.refuse("tools", "prefix")
    message: Message = {"role": role}
    thoughts: list[str] = []
    if isinstance(given.values.get("content"), list):
        parts = (_part(each, role, thoughts) for each in _objects(given, "content"))
        message["content"] = [part for part in parts if part]
        if role == "tool":
            message["content"] = as_text(message["content"])
    elif role == "user" or given.has("content"):
        message["content"] = given.need("content", str)
    if role == "user":
        return message
    message |= {key: given.get(key, str, None) for key in _TEXT_KEYS}
    if role == "assistant" and message["reasoning_content"] is None:
        message["reasoning_content"] = given.get("reasoning", str, "".join(thoughts) or None)
    return message | {"tool_calls": [_call(each) for each in _objects(given, "tool_calls")]}


def as_text(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Join a message's parts, unless one is an image."""
    if isinstance(content, str) or any(part["type"] != "text" for part in content):
        return content
    return " ".join(part["text"] for part in content)


def _part(part: Fields, role: str, thoughts: list[str]) -> dict[str, Any] | None:
    kinds = ["text", "image_url", *["thinking", "reasoning"] * (role == "assistant")]
    kind = checks.one_of(part.path("type"), part.need("type", str), kinds)
    if kind == "text":
        return {"type": "text", "text": part.need("text", str)}
    if kind != "image_url":
        thoughts.append(part.need("thinking" if part.has("thinking") else "text", str))
        return None
    if not isinstance(url := part.values.get("image_url"), str):
        image = part.inner("image_url")
        image.refuse(*_IMAGE_OPTIONS)
        url = image.need("url", str)
    return {"type": "image", "url": url}


def _call(call: Fields) -> dict[str, Any]:
    function = call.inner("function")
    arguments = function.values.get("arguments")
    if not isinstance(arguments, dict):
        arguments = function.get("arguments", str, "")
    return {
        "id": call.get("id", str, None),
        "index": call.get("index", int, None),
        "type": "function",
        "function": {"name": function.need("name", str), "arguments": arguments},
    }
