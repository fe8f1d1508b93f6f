"""The table of reply formats that both clients share, and how its entries combine."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang_scheduler.text._replies.fields import Field, Role, read_template
from sglang_scheduler.text._replies.pattern import Pattern
from sglang_scheduler.text._replies.reply_format import ReplyFormat

OWN = "response_template"
"""This parser's name stands for the checkpoint's own template."""
_VERSION = 1
_FIXED_PATTERN = re.compile(r"(?:[^\\.*+?()|\[\]{}^$]|\\[^\w\n])+")
_NAMES = {"tool_parser": "tool_parsers", "reasoning_parser": "reasoning_parsers"}


class Entry:
    """How one family writes its replies. It is compiled on first use, and never changes."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.name: str = row["name"]
        self.template: Any = row["response_template"]
        self.forced: Any = row.get("forced", {})
        self.written: Any = row.get("written", {})
        self.parsers: dict[str, list[str]] = {k: row.get(key, []) for k, key in _NAMES.items()}

    @functools.cached_property
    def compiled(self) -> tuple[Pattern, list[Field]]:
        return read_template(self.template)

    @functools.cached_property
    def thoughts(self) -> list[list[str]]:
        """The opener, the closer and any next header of each thinking block with fixed ones."""
        if "thoughts" in self.forced:
            return list(self.forced["thoughts"])
        fields = self.template["fields"].items()
        blocks = (field for name, field in fields if name.startswith(Role.REASONING.value))
        pairs = ([_fixed(block, "open"), _fixed(block, "close")] for block in blocks)
        return [pair for pair in pairs if all(pair)]

    def fields(self, *roles: Role) -> list[Field]:
        return [field for field in self.compiled[1] if field.role in roles]


def _fixed(field: Mapping[str, Any], key: str) -> str:
    """Return a delimiter's text, or "" if it has none or several."""
    if isinstance(text := field.get(key), str):
        return text
    pattern = field.get(f"{key}_pattern") or ""
    return re.sub(r"\\(.)", r"\1", pattern) if _FIXED_PATTERN.fullmatch(pattern) else ""


@functools.cache
def entries() -> list[Entry]:
    """Return the table in the order of detection. The default entry is last."""
    table = json.loads((Path(__file__).parents[1] / "reply_formats.json").read_bytes())
    if table["version"] != _VERSION:
        raise ValueError(f"reply_formats.json has version {table['version']}, not {_VERSION}")
    return [Entry(row) for row in table["formats"]]


def default_entry() -> Entry:
    """Return the entry for the JSON calls and the `<think>` block that most models write."""
    return entries()[-1]


@functools.cache
def textual_entry() -> Entry:
    """Return an entry without markup. As the one for reasoning, it leaves thoughts in the text."""
    template = default_entry().template
    fields = {"content": template["fields"]["content"]}
    return Entry({"name": "text", OWN: template | {"fields": fields}})


def parser_names(keyword: str) -> list[str]:
    """Return the values that `tool_parser` or `reasoning_parser` may have."""
    return sorted({OWN, *(name for entry in entries() for name in entry.parsers[keyword])})


def check_parser(keyword: str, name: object) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise TypeError(f"{keyword} must be a string, got {type(name).__name__}")
    if name not in (known := parser_names(keyword)):
        raise ValueError(f"{keyword} must be one of {', '.join(known)}, got {name!r:.80}")
    return name


@functools.lru_cache(maxsize=256)
def combine(tools: Entry | None, reasoning: Entry, *lenient: Role) -> ReplyFormat:
    """Take calls from one entry and reasoning from another. `tools` is None if none are offered.

    The default entry's fields of the `lenient` roles are read as well.
    """
    chosen = list(dict.fromkeys(filter(None, (tools, reasoning))))
    own = next((entry for entry in chosen if entry.name == OWN), None)
    fields = reasoning.fields(Role.REASONING) + (tools.fields(Role.CALLS) if tools else [])
    # The entries that know the model best say what its text looks like.
    specific = [entry for entry in chosen if entry not in (default_entry(), textual_entry())]
    for entry in [own] if own else specific or chosen[:1]:
        fields += entry.fields(Role.TEXT, Role.MARKUP)
    fallbacks = [field for field in default_entry().fields(*lenient) if field not in fields]
    return ReplyFormat(fields, fallbacks, own.compiled[0] if own else None)


def default_format(*, has_tools: bool) -> ReplyFormat:
    return combine(default_entry() if has_tools else None, default_entry())
