"""With no parser named, Go reads back what each of trl's chat templates writes, and replays it."""

import json

import pytest

from sglang_scheduler.text import Tokenizer
from tests.support.template_turns import (
    MESSAGES,
    PADS_ITS_TEXT,
    TOOLS,
    special_tokens,
    turns,
    typed,
    ways_to_send,
)
from tests.support.trl_templates import templates, write_folder

pytestmark = pytest.mark.interop

NAMES = " ".join(tool["function"]["name"] for tool in TOOLS)


def calls_of(message):
    functions = (call["function"] for call in message.get("tool_calls", []))
    return typed([each | {"arguments": json.loads(each["arguments"])} for each in functions])


def check(template, folder, read_in_go, drive):
    written = turns(template)
    # The client refuses tools that the prompt leaves out, so such a template gets a line for them.
    added = "" if all(name in written["answer"].prompt for name in NAMES.split()) else NAMES
    source = "{{ " + f"{added!r} if tools else ''" + " }}" + templates()[template]
    options = {"chat_template": source} if added else {}
    write_folder(template, folder, special_tokens=special_tokens(template), **options)
    tokenizer = Tokenizer.load(folder)
    for turn in written.values():
        chat = {"messages": MESSAGES, "tools": TOOLS if turn.calls else None}
        chat["variables"] = turn.variables
        stop = [tokenizer.encode(turn.stop, add_special_tokens=False)] if turn.stop else []
        cases = [{"chat": chat, "chunks": way + stop} for way in ways_to_send(tokenizer, turn)]
        for (message,) in read_in_go(cases, folder=folder):
            assert message["content"].strip() == turn.text
            assert message.get("reasoning_content", "") == turn.reasoning
            assert calls_of(message) == typed(turn.calls)
        if template in PADS_ITS_TEXT:
            message["content"] = message["content"].strip()
        variables = turn.variables | {"add_generation_prompt": False}
        chat = {"messages": [*MESSAGES, message], "tools": TOOLS, "variables": variables}
        (replayed,) = drive(folder, [{"chat": chat}])
        assert (replayed.get("error"), replayed["text"]) == (None, added + turn.finished)


def test_each_template_is_read_back_and_replayed(tmp_path, read_in_go, drive):
    failures = {}
    for template in templates():
        try:
            check(template, tmp_path / template, read_in_go, drive)
        except AssertionError as error:
            failures[template] = str(error)
    assert len(templates()) == 108
    assert not failures, "\n".join(map("{0[0]}: {0[1]}".format, failures.items()))
