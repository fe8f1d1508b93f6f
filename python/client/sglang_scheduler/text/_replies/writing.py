"""Writes a reply as a model would, by the table that `ChatParser` reads it with."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from sglang_scheduler.text._replies import probe
from sglang_scheduler.text._replies.choice import Choice, Reading, named_entry, spelling
from sglang_scheduler.text._replies.table import OWN, default_entry
from sglang_scheduler.text._tokenizer import Tokenizer

_SLOT = re.compile(r"\{(name|index|arguments|key|type|value)\}")
_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}

Call = Mapping[str, Any]
Forced = Literal["list", "arguments"]


class Reply(NamedTuple):
    """What a model says. Each call has a `name` and `arguments`."""

    reasoning: str | None = None
    text: str = ""
    calls: Sequence[Call] = ()


class Setting(NamedTuple):
    """What a request means for its reply's markup."""

    open_thought: int | None = None
    """The prompt has opened the thinking block of this number."""
    is_text_open: bool = False
    """The prompt has the marker that comes before the text."""
    must_think: bool = False
    forced: Forced | None = None
    """In place of text and markup, the reader expects a list of calls or one call's arguments."""


class Writer:
    """Writes one model's replies. It never changes, so threads may share it."""

    def __init__(self, read_as: Choice, written_as: Choice, calls: Mapping[str, Any]) -> None:
        """`calls` has the form of the table's `forced` key."""
        self._format = read_as.reply_format(has_tools=True)
        self._calls, self._family = calls, written_as.tools.name
        self._thoughts = [*written_as.reasoning.thoughts, *default_entry().thoughts]
        self._details = written_as.tools.written or written_as.reasoning.written
        self.calls_stop: str | None = self._details.get("stop")
        """A turn with calls ends in this token, if the model stops at it."""

    def setting_after(self, prompt: str) -> Setting:
        """Return what the end of a prompt has opened."""
        reading = Reading.after(prompt, "", self._format, {})
        if reading.opens_thinking:
            opened = reading.tail or prompt[-len("<think>") - 2 :]
            kinds = (at for at, each in enumerate(self._thoughts) if each[0].strip() in opened)
            return Setting(open_thought=next(kinds, 0))
        opener = self._details.get("answer", [""])[0]
        return Setting(is_text_open=bool(opener) and prompt.endswith(opener))

    def write(self, reply: Reply, setting: Setting) -> str:
        """Return the reply without its stop token."""
        thought = ""
        opener, closer, *header = self._thoughts[setting.open_thought or 0]
        if setting.open_thought is not None:
            thought = "".join([reply.reasoning or "", closer, *header])
        elif reply.reasoning is not None or setting.must_think:
            thought = "".join([opener, reply.reasoning or "", closer, *header])
        if setting.forced == "arguments":
            return thought + _json(reply.calls[0]["arguments"])
        if setting.forced == "list":
            listed = [{"name": c["name"], "parameters": c["arguments"]} for c in reply.calls]
            return thought + _json(listed)
        around: list[str] = self._details.get("preamble" if reply.calls else "answer", ["", ""])
        before, after = around
        if setting.is_text_open and not thought:
            before = ""
        elif reply.calls and not reply.text:
            before = after = ""
        return thought + before + reply.text + after + self._section(reply.calls)

    def check(self, reply: Reply) -> None:
        """Raise ValueError, with a text that begins with the field, unless it is read back."""
        if len(reply.calls) > 1 and "separator" not in self._calls:
            problem = f"the model's format ({self._family}) has one call in a turn"
            raise ValueError(f"tool_calls has {len(reply.calls)} entries, but {problem}")
        for name, part in (("reasoning", reply._replace(calls=())), ("tool_calls", reply)):
            if not self._is_read_back(part):
                problem = "a part of it would be taken for the model's markup"
                raise ValueError(f"{name} would not be read back as it is: {problem}")

    def _is_read_back(self, reply: Reply) -> bool:
        parser = Reading(self._format, _schemas(reply.calls)).parser()
        text, reasoning, _ = parser.push(self.write(reply, Setting()), final=True)
        calls = [{"name": call.name, "arguments": call.arguments} for call in parser.calls]
        return (
            reasoning.strip() == (reply.reasoning or "").strip()
            and text.strip() == reply.text.strip()
            and calls == list(reply.calls)
        )

    def _section(self, calls: Sequence[Call]) -> str:
        if not calls:
            return ""
        form = self._calls
        written = (
            _filled(form["call"], name=c["name"], index=str(at), arguments=self._arguments(c))
            for at, c in enumerate(calls, self._details.get("first_index", 0))
        )
        separator: str = form.get("separator", "")
        return f"{form.get('open', '')}{separator.join(written)}{form.get('close', '')}"

    def _arguments(self, call: Call) -> str:
        if "json" not in self._calls:
            return _json(call["arguments"])
        between: str = self._calls.get("between", "")
        return between.join(self._argument(*pair) for pair in call["arguments"].items())

    def _argument(self, key: str, value: Any) -> str:
        if isinstance(value, str) and "text" in self._calls:
            return _filled(self._calls["text"], key=key, value=value)
        return _filled(self._calls["json"], key=key, type=_type(value), value=self._literal(value))

    def _literal(self, value: Any) -> str:
        if quote := self._details.get("quote"):
            return _quoted(value, quote)
        return _python(value) if self._details.get("python") else _json(value)


def writer_for(
    tokenizer: Tokenizer, render: probe.Render, template: object, choice: Choice
) -> Writer:
    """The arguments are as for `spelling`."""
    written_as = choice
    # A checkpoint's own template says only how to read. The table may know how to write the same.
    if OWN in (choice.tools.name, choice.reasoning.name):
        tools = probe.find_tools(render)
        reasoning = probe.find_reasoning(render, tools) or tools
        if choice.tools.name == OWN and tools and tools.forced:
            written_as = written_as._replace(tools=tools)
        if not choice.reasoning.thoughts and reasoning:
            written_as = written_as._replace(reasoning=reasoning)
    calls = spelling(tokenizer, render, template, written_as)
    if "call" not in calls:  # Readers take these calls from a model whose format they do not know.
        calls = named_entry(tokenizer, "tool_parser", "hermes").forced
    return Writer(choice, written_as, calls)


def _filled(form: str, **slots: str) -> str:
    return _SLOT.sub(lambda slot: slots.get(slot[1], slot[0]), form)


def _type(value: Any) -> str:
    return _TYPES.get(type(value), "number")


def _schemas(calls: Sequence[Call]) -> dict[str, Any]:
    """A format without quotes needs the tools' schemas, which a reader would have."""
    schemas: dict[str, Any] = {}
    for call in calls:
        empty = {"properties": defaultdict[str, Any](lambda: {"type": []})}
        properties = schemas.setdefault(call["name"], empty)["properties"]
        for key, value in call["arguments"].items():
            if _type(value) not in (types := properties[key]["type"]):
                types.append(_type(value))
    return schemas


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(key)}: {_python(v)}" for key, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_python, value)) + "]"
    return _json(value) if isinstance(value, str) else repr(value)


def _quoted(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_quoted(v, quote)}" for key, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_quoted(each, quote) for each in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)
