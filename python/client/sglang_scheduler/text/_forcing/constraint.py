"""Decides how one chat's calls are forced: in which format, and after what thinking."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sglang_scheduler.text._forcing import tag
from sglang_scheduler.text._forcing.tag import Spelling, Thought
from sglang_scheduler.text._tools import Tools

_MARKER = re.compile(r"\s*(?:<[^<>{}]+>|\[[A-Z_]+\])")


class Thinking(NamedTuple):
    """What is known of the thinking that may come before the calls."""

    markers: Sequence[Sequence[Any]] = ()
    """Each has the opener, the closer and any header of a block that this model may write."""
    opened: str = ""
    """If the prompt has opened a block, this is the prompt's end."""
    is_invited: bool = False
    """The caller has named a parser for reasoning, and so expects some."""
    is_delayed: bool = False
    """The caller has asked the server to start the constraint after the block."""
    may_be_delayed: bool = False
    """The server may do that unasked."""


def structural_tag(tools: Tools, spelling: Spelling, thinking: Thinking) -> tuple[str | None, bool]:
    """Return the tag, and whether the server must delay it until the thinking has ended.

    Without a tag, the JSON list in `tools.schema` is all that is needed or possible.
    """
    thought = _thought(thinking)
    is_delayed = thought is not None and not thought.closer
    # The caller's schemas may hold tuples and mappings of any kind.
    schemas = json.loads(json.dumps(tools.forced))
    calls = tag.spelled_calls(spelling, schemas, several=tools.may_call_several)
    if calls is None and (thought is None or is_delayed):
        return None, is_delayed
    return json.dumps(
        tag.after_thought(thought, calls or tag.json_format(tools.schema))
    ), is_delayed


def text_or_calls(tools: Tools, spelling: Spelling) -> str | None:
    """Return a tag that leaves the model free to write text, but holds any call to its schema.

    Return None if no marker announces the model's calls, or if they cannot be spelled.
    """
    schemas = json.loads(json.dumps(tools.forced))
    calls = tag.spelled_calls(spelling, schemas, several=tools.may_call_several)
    marker = _MARKER.match(spelling.get("open", "") + spelling.get("call", ""))
    return json.dumps(tag.after_text(marker[0], calls)) if calls and marker else None


def _thought(thinking: Thinking) -> Thought | None:
    if thinking.is_delayed:
        return Thought()
    if thinking.opened:
        kinds = (Thought(*each) for each in thinking.markers if each[0].strip() in thinking.opened)
        # A server that delays the constraint has seen the closer already, and must not wait for it.
        return next(kinds, Thought())._replace(opener="", is_optional=thinking.may_be_delayed)
    if thinking.is_invited and thinking.markers:
        return Thought(*thinking.markers[0])._replace(is_optional=True)
    return None
