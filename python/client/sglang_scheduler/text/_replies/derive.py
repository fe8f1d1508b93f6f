"""Makes a field of a `response_template` from what a chat template wrote for the probe.

It knows markers around JSON, and around tags for keys and values. The caller checks the result.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

TOOL, THOUGHT, ANSWER = "probe_tool", "Zq7thought", "Zq7answer"
ARGUMENTS = {"a_key": "Zq7 one", "b_key": "Zq7 two", "c_key": 7}

_LONGEST_PROBE = 4000
_MARKER = r"<[^<>\s]*>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{_MARKER}|\w+|\S")
_ID = re.compile(r"call0000\d|\d+")
_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}


class _Call(NamedTuple):
    """Where a call lies, the pattern from there to its arguments, and how those are read."""

    start: int
    end: int
    head: str
    field: dict[str, Any]


def thinking_field(turn: str) -> dict[str, Any] | None:
    before, _, after = turn[-_LONGEST_PROBE:].partition(THOUGHT)
    opener, closer = _pieces(before)[-1:], _pieces(after.partition(ANSWER)[0])
    if not (opener and closer and re.fullmatch(_MARKER, opener[0])):
        return None
    return {"open": opener[0], "close_pattern": _pattern(closer)}


def calls_field(one: str, two: str) -> dict[str, Any] | None:
    """Take a reply with one call, and one with two, which is empty if the template refused."""
    if max(len(one), len(two)) > _LONGEST_PROBE or (call := _find(one)) is None:
        return None
    before, after = _pieces(one[: call.start]), _pieces(one[call.end :])
    opener, closer = _pattern(before), _pattern(after)
    if (first := _find(two)) and (second := _find(rest := two[first.end :])):
        # What is also between two calls belongs to each. The rest surrounds them all.
        between = _pieces(rest[: second.start])
        ends = shared_length(between, after)
        begins = shared_length(between[ends:][::-1], before[::-1])
        section, own = before[: len(before) - begins], before[len(before) - begins :]
        lead = rf"(?:{_pattern(section)}\s*|\G\s*)" if section else ""
        opener = lead + _pattern(own)
        endings = filter(None, (after[ends:], between[ends : len(between) - begins]))
        closer = _pattern(after[:ends]) + "".join(rf"(?:\s*{_pattern(e)})?" for e in endings)
    # Without a marker, a call is sought only where the answer begins.
    opener = (opener or r"\G") + r"\s*" + call.head
    return {"open_pattern": opener, "close_pattern": closer, "repeats": True, **call.field}


def _find(reply: str) -> _Call | None:
    name = reply.find(TOOL)
    if name < 0:
        return None
    for brace in re.finditer(r"\{", reply):
        with contextlib.suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(reply, brace.start())
            if value == ARGUMENTS and name < brace.start():
                head = _NAME + r"\s*" + _pattern(_pieces(reply[name + len(TOOL) : brace.start()]))
                return _Call(name, end, head, {"content": "json", "transform": _NAMED})
            if (named := _path(value, TOOL)) and (given := _path(value, ARGUMENTS)):
                transform = {
                    "function": {"name": f"{{content{named}}}", "arguments": f"{{content{given}}}"}
                }
                return _Call(brace.start(), end, "", {"content": "json", "transform": transform})
    return _find_tags(reply, name)


def _path(value: Any, wanted: object) -> str | None:
    """Return the keys that lead to a value, each after a dot."""
    for key, each in value.items() if isinstance(value, dict) else ():
        if (rest := "" if each == wanted else _path(each, wanted)) is not None:
            return f".{key}{rest}"
    return None


def _find_tags(reply: str, name: int) -> _Call | None:
    gaps, at = [], name + len(TOOL)
    for word in (str(each) for pair in ARGUMENTS.items() for each in pair):
        if (found := reply.find(word, at)) < 0:
            return None
        gaps.append(reply[at:found])
        at = found + len(word)
    to_key, to_value, to_next = gaps[:3]
    following = list(_PIECE.finditer(reply, at))
    ends = shared_length(_pieces(to_next), [piece[0] for piece in following])
    begins = shared_length(_pieces(to_next)[ends:][::-1], _pieces(to_key)[::-1])
    if not (ends and begins):
        return None
    # A value keeps its own whitespace, and loses only what the template puts around it.
    lead, trail = to_value[len(to_value.rstrip()) :], to_next[: -len(to_next.lstrip())]
    opening = _pattern(_pieces(to_key)[-begins:])
    tag = (
        rf"{opening}\s*(?P<key>[\w.-]+)\s*{_pattern(_pieces(to_value))}(?:{re.escape(lead)})?"
        rf"(?P<value>.*?)(?:{re.escape(trail)})?{_pattern(_pieces(to_next)[:ends])}"
    )
    field = {"content": "xml-inline", "content_args": {"tag_pattern": tag}, "transform": _NAMED}
    head = _NAME + r"\s*" + _pattern(_pieces(to_key)[:-begins])
    return _Call(name, following[ends - 1].end(), head, field)


def _pieces(text: str) -> list[str]:
    """Split a text into markers, words and signs. Ids and counts all become one piece, "0"."""
    return ["0" if _ID.fullmatch(piece) else piece for piece in _PIECE.findall(text)]


def _pattern(pieces: list[str]) -> str:
    return r"\s*".join(r"[\w-]+" if piece == "0" else re.escape(piece) for piece in pieces)


def shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the start that both have."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
