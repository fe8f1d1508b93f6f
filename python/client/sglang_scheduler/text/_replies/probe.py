"""Has a chat template write a call and a thought, and finds the format that reads them back."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text._replies import derive, spelling
from sglang_scheduler.text._replies.derive import ANSWER, ARGUMENTS, THOUGHT, TOOL
from sglang_scheduler.text._replies.fields import Role
from sglang_scheduler.text._replies.parser import ChatParser
from sglang_scheduler.text._replies.table import Entry, combine, default_entry, entries

Render: TypeAlias = Callable[[list[dict[str, Any]], list[dict[str, Any]] | None, bool], str]
"""This takes messages, tools, and whether to add the generation prompt."""

_QUESTION = "Zq7ask"
_ASK = {"role": "user", "content": _QUESTION}
_SCHEMA = {
    "type": "object",
    "properties": {
        key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
        for key, value in ARGUMENTS.items()
    },
    "required": list(ARGUMENTS),
}
_TOOLS = [
    {"type": "function", "function": {"name": TOOL, "description": "Try.", "parameters": _SCHEMA}}
]
# Mistral wants ids of nine characters, and Kimi writes the id in place of the name.
_IDS = ("call0000", f"functions.{TOOL}:")
_OPEN_MARKER = re.compile(r"[<\[][^<>\[\]\s]*\Z")
_CLOSING_TAG = re.compile(r"</[^<>]*>")
_LAST_MARKER = re.compile(r"<[^<>]*>\Z")


class _Turn(NamedTuple):
    """What a template writes for the assistant, and what it has written before that."""

    prompt: str
    reply: str
    stop: str


def find_tools(render: Render) -> Entry | None:
    """Return the entry that reads the template's calls, or one derived from them."""
    one = _calls(render, 1)
    if one is None:
        return None

    def leftover(entry: Entry) -> int | None:
        text, _, calls = _read(entry, entry, one)
        return len(text.strip()) if calls == [(TOOL, ARGUMENTS)] else None

    def derived() -> dict[str, Any] | None:
        two = _calls(render, 2)
        return derive.calls_field(one.reply, two.reply if two else "")

    return _best(entries(), Role.CALLS, leftover, derived)


def find_reasoning(render: Render, tools: Entry | None) -> Entry | None:
    """Return the entry that reads the template's thoughts. The entry for tools is tried first."""
    keys = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), THOUGHT)
    turn = _turn(render, {"content": ANSWER, **keys}, None)
    if turn is None or THOUGHT not in turn.reply:
        return None

    def leftover(entry: Entry) -> int | None:
        text, thought, _ = _read(None, entry, turn)
        return len(text.strip()) - len(ANSWER) if thought == THOUGHT and ANSWER in text else None

    candidates = [tools, *entries()] if tools else entries()
    written = turn.prompt.rpartition(_QUESTION)[2] + turn.reply
    return _best(candidates, Role.REASONING, leftover, lambda: derive.thinking_field(written))


def find_spelling(render: Render, tools: Entry, reasoning: Entry) -> Mapping[str, Any]:
    """Return how to write calls that `tools` reads. The template's way outranks the table's."""
    listed: Mapping[str, Any] = tools.forced
    one, two = _calls(render, 1), _calls(render, 2)
    if one is None or ("call" in listed and spelling.has_markers_of(listed, one.reply)):
        return listed
    reply = one.reply
    for _, closer, *_ in (*reasoning.thoughts, *default_entry().thoughts):
        reply = reply.rpartition(closer)[2]  # A template may write an empty thought first.
    found = spelling.derive_spelling(reply, two.reply if two else "")

    def is_read(reply: str, count: int) -> bool:
        parser = ChatParser({TOOL: _SCHEMA}, combine(tools, tools))
        text = parser.push(reply, final=True, stop=one.stop)[0]
        calls = {call.id: (call.name, call.arguments) for call in parser.calls}
        return not text.strip() and list(calls.values()) == [(TOOL, ARGUMENTS)] * count

    if found is None or not is_read(reply, 1):
        return listed
    call = reply.lstrip("\n").rstrip()[len(found["open"]) :].removesuffix(found["close"])
    if not is_read(found["open"] + call + found.get("separator", "") + call + found["close"], 2):
        found.pop("separator", None)
    return found


def _best(
    candidates: Iterable[Entry],
    role: Role,
    leftover: Callable[[Entry], int | None],
    derived: Callable[[], dict[str, Any] | None],
) -> Entry | None:
    """Return the first entry that reads the probe and leaves the least markup in the text."""

    def tried() -> Iterator[Entry]:
        yield from (entry for entry in candidates if entry.fields(role))
        if field := derived():
            fields = {role.value[0]: field, "content": {"content_args": {"strip": False}}}
            template = {**default_entry().template, "fields": fields}
            yield Entry({"name": "derived", "response_template": template})

    best, least = None, 0
    with contextlib.suppress(ValueError):  # A derived pattern may be too large.
        for entry in tried():
            if (left := leftover(entry)) is not None and (best is None or left < least):
                best, least = entry, left
                if left == 0:
                    break
    return best


def _read(tools: Entry | None, reasoning: Entry, turn: _Turn) -> tuple[str, str, list[Any]]:
    reply_format = combine(tools, reasoning, Role.REASONING) if tools else combine(None, reasoning)
    parser = ChatParser({TOOL: _SCHEMA}, reply_format, tail=reply_format.tail(turn.prompt))
    text, thought, _ = parser.push(turn.reply, final=True, stop=turn.stop)
    return text, thought, [(call.name, call.arguments) for call in parser.calls]


def _calls(render: Render, count: int) -> _Turn | None:
    """Templates differ in the ids, the kind of arguments and the empty content that they take."""
    forms = itertools.product(_IDS, (ARGUMENTS, json.dumps(ARGUMENTS)), ("", None))
    for call_id, arguments, content in forms:
        function = {"name": TOOL, "arguments": arguments}
        calls = [
            {"id": f"{call_id}{index + 1}", "type": "function", "function": function}
            for index in range(count)
        ]
        turn = _turn(render, {"content": content, "tool_calls": calls}, _TOOLS)
        if turn and TOOL in turn.reply:
            return turn
    return None


def _turn(render: Render, message: dict[str, Any], tools: list[Any] | None) -> _Turn | None:
    def written(*turns: dict[str, Any]) -> str:
        messages = [_ASK, *({"role": "assistant", **turn} for turn in turns)]
        return render(messages, tools, not turns).rpartition(_QUESTION)[2]

    try:
        prompt, whole, plain = written(), written(message).rstrip(), written({"content": ANSWER})
    except (ValueError, TokenizerError):
        return None
    shared = prompt[: derive.shared_length(prompt, whole)]
    if shared != prompt:  # The prompt opens a thought, say, that the finished turn lacks.
        shared = _OPEN_MARKER.sub("", shared)
        if closer := _CLOSING_TAG.match(whole, len(shared)):  # GLM marks the lack with this.
            shared += closer[0]
    reply, ending = whole[len(shared) :], plain.rpartition(ANSWER)[2].strip()
    if ending and not reply.endswith(ending):  # A call may end in a stop token of its own.
        ending = found[0] if (found := _LAST_MARKER.search(reply)) else ""
    return _Turn(shared, reply.removesuffix(ending), ending)
