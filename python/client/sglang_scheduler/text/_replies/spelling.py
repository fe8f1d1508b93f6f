"""Finds how a model spells its calls, from what its chat template wrote for the probe.

The result has the form of the table's `forced` key. The caller checks that it reads back.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from sglang_scheduler.text._replies.derive import ARGUMENTS, TOOL

_MARKER = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
_TAG_START = re.compile(r"[<\[][^<\[]*\Z")


def has_markers_of(spelling: Mapping[str, Any], reply: str) -> bool:
    """Return whether a reply has the markers of a spelling, and so is no variant of it."""
    # A marker after the arguments may have been taken for the stop token.
    markers = _MARKER.findall(spelling.get("open", "") + spelling["call"].split("{arguments}")[0])
    return all(marker in reply for marker in markers if "{" not in marker)


def derive_spelling(one: str, two: str) -> dict[str, Any] | None:
    """Take a reply with one call and no thought, and a reply with two, which may be empty."""
    if (found := _call(one)) is None:
        return None
    start, end, spelling = found
    spelling |= {"open": one[:start].lstrip("\n"), "close": one[end:].rstrip()}
    if (first := _call(two)) and (second := _call(rest := two[first[1] :])):
        spelling["separator"] = rest[: second[0]]
    return spelling


def _call(reply: str) -> tuple[int, int, dict[str, Any]] | None:
    """Return where the first call's name starts and its arguments end, and their spelling."""
    if (start := reply.find(TOOL)) < 0:
        return None
    if (found := _json_arguments(reply, start) or _tagged_arguments(reply, start)) is None:
        return None
    first, end, wrappers = found
    return (
        start,
        end,
        {"call": reply[start:first].replace(TOOL, "{name}") + "{arguments}", **wrappers},
    )


def _json_arguments(reply: str, start: int) -> tuple[int, int, dict[str, str]] | None:
    first = reply.rfind("{", start, max(reply.find(next(iter(ARGUMENTS)), start), 0))
    with contextlib.suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder().raw_decode(reply, max(first, start))
        if value == ARGUMENTS:
            return first, end, {}
    return None


def _tagged_arguments(reply: str, start: int) -> tuple[int, int, dict[str, str]] | None:
    words = (re.escape(str(word)) for pair in ARGUMENTS.items() for word in pair)
    match = re.compile("(.*?)" + "(.*?)".join(words), re.DOTALL).match(reply, start)
    if match is None or (opener := _TAG_START.search(match[3])) is None:
        return None
    to_key, to_text, to_next, _, _, to_json = match.groups()
    after = to_next[: opener.start()]
    closer = after.rstrip()
    if not (closer and to_key.endswith(opener[0]) and reply.startswith(closer, match.end())):
        return None
    # The space after an argument may come only where another follows.
    ending = after if reply.startswith(after, match.end()) else closer
    wrappers = {
        "text": f"{opener[0]}{{key}}{to_text}{{value}}{ending}",
        "json": f"{opener[0]}{{key}}{to_json}{{value}}{ending}",
        "between": after.removeprefix(ending),
    }
    return start + len(to_key) - len(opener[0]), match.end() + len(ending), wrappers
