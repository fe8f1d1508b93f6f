"""Tool definitions, and the JSON Schema that forces calls to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sglang_scheduler.text import _schemas

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Tools:
    """The tools that a chat offers, with their definitions in OpenAI's nested form."""

    definitions: list[Mapping[str, Any]]
    parameters: Mapping[str, Mapping[str, Any]]
    """This has the schema of each tool, by its name."""
    schema: dict[str, Any] | None
    """This forces calls as a JSON list. None leaves the choice to the model."""
    forced: Mapping[str, Mapping[str, Any]]
    """A forced call is to one of these tools, and has these arguments."""
    may_call_several: bool


def read_tools(tools: object, choice: object) -> Tools | None:
    """Check OpenAI's `tools` and `tool_choice`. Return None if the model is to see no tools."""
    if not isinstance(tools, Sequence | None) or isinstance(tools, str):
        raise TypeError(f"tools must be a list, got {type(tools).__name__}")
    if choice == "none" or (not tools and choice in (None, "auto")):
        return None
    if not tools:
        raise ValueError(f"tool_choice={choice!r} needs tools")
    parameters: dict[str, Mapping[str, Any]] = {}
    definitions: list[Mapping[str, Any]] = []
    for index, tool in enumerate(tools):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise TypeError(f"tools[{index}] must be a function with a name, got {tool!r:.80}")
        if not isinstance(function.get("parameters"), Mapping | None):
            raise TypeError(f"the parameters of tools[{index}] must be a JSON Schema")
        if function["name"] in parameters:
            raise ValueError(f"tools has two called {function['name']!r}")
        given = function.get("parameters") or _NO_PARAMETERS
        is_strict = function.get("strict") is True and choice not in (None, "auto")
        parameters[function["name"]] = _schemas.closed(given) if is_strict else given
        definitions.append(tool if "function" in tool else {"type": "function", "function": tool})
    match choice:
        case None | "auto":
            names = []
        case "required":
            names = list(parameters)
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)} if (
            name in parameters
        ):
            names = [name]
        case _:
            allowed = ", ".join(["auto", "none", "required", *parameters])
            raise ValueError(f"tool_choice must be one of {allowed}, got {choice!r}")
    forced = {name: _of_arguments(parameters[name]) for name in names}
    several = choice == "required"
    schema = _calls_to(forced) | ({} if several else {"maxItems": 1}) if forced else None
    return Tools(definitions, parameters, schema, forced, several)


def _of_arguments(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The schema is to lie inside another, where it can have no identity of its own."""
    return {"type": "object"} | {k: v for k, v in schema.items() if k not in ("$id", "$schema")}


def _calls_to(parameters: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Each tool's schema moves whole under a name of its own, and its references follow."""
    definitions, choices = {}, []
    for index, (name, schema) in enumerate(parameters.items()):
        home = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = _schemas.moved(schema, home)
        properties = {"name": {"const": name}, "parameters": {"$ref": home}}
        closed = {"required": list(properties), "additionalProperties": False}
        choices.append({"type": "object", "properties": properties, **closed})
    return {"type": "array", "minItems": 1, "items": {"anyOf": choices}, "$defs": definitions}
