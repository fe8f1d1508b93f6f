"""A `repr` for results, which may hold megabytes of logprobs and hidden states."""

import dataclasses
from typing import Any

_CHARACTERS = 80
_ITEMS = 3


def brief(result: Any) -> str:
    """Show the fields that hold anything, with long texts cut and long lists counted."""
    fields = (field for field in dataclasses.fields(result) if field.repr)
    shown = (
        f"{field.name}={_short(field.name, value)}"
        for field in fields
        if (value := getattr(result, field.name)) not in (None, [], {}, field.default)
    )
    return f"{type(result).__name__}({', '.join(shown)})"


def _short(name: str, value: Any) -> str:
    if isinstance(value, str) and len(value) > _CHARACTERS:
        return f"{value[:_CHARACTERS]!r}...<{len(value)} characters>"
    if name == "tool_calls":
        return f"<{len(value)}: {', '.join(call.name for call in value[:_ITEMS])}>"
    if name in ("completions", "weight_versions"):
        more = [f"<{len(value) - _ITEMS} more>"] * (len(value) > _ITEMS)
        return f"[{', '.join([*map(repr, value[:_ITEMS]), *more])}]"
    return f"<{len(value)}>" if isinstance(value, list | dict) else repr(value)
