"""Reads a chat reply as the client would, without a server."""

import itertools
import json
import random
import warnings

from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._chat import Chat
from sglang_scheduler.text._replies.choice import Reading

SILENT = "{% for message in messages %}{{ message.content }}{% endfor %}"


def tokenizer_of(chat_template=SILENT, response_template=None):
    config = {"chat_template": chat_template, "response_template": response_template}
    spec = {"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}
    files = {"tokenizer.json": spec, "tokenizer_config.json": config}
    return Tokenizer("a test", {name: json.dumps(each).encode() for name, each in files.items()})


_PLAIN = tokenizer_of()  # Cases share it, so that it is probed once.


def reading_of(case, tools):
    """Return the choice and the reading for a case in the form of tests/golden/replies.json."""
    own = {key: case[key] for key in ("chat_template", "response_template") if key in case}
    tokenizer = tokenizer_of(**own) if own else _PLAIN
    names = {key: case.get(key) for key in ("tool_parser", "reasoning_parser")}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        choice = Chat(messages=[], tools=None, variables={}, **names).choice(tokenizer)
    tools = {} if case.get("no_tools") else tools
    known = choice.reply_format(has_tools=bool(tools))
    return choice, Reading.after(case.get("prompt", ""), case.get("prefill", ""), known, tools)


def cuts_of(reply, seed=0):
    """Yield the reply in pieces: whole, by character, and cut at random."""
    yield [reply]
    yield list(reply)
    chance = random.Random(seed)
    for count in (1, 2, 5, len(reply) // 4):
        cuts = sorted(chance.choices(range(len(reply) + 1), k=count))
        yield [reply[start:end] for start, end in itertools.pairwise([0, *cuts, len(reply)])]


def read(parser, pieces, stop=""):
    """Return the text, reasoning and calls. The last delta of each call must be all of it."""
    steps = [parser.push(piece, final=False) for piece in pieces[:-1]]
    steps.append(parser.push("".join(pieces[-1:]), final=True, stop=stop))
    texts, thoughts, grown = zip(*steps, strict=True)
    latest = {call.index: call for step in grown for call in step}
    for call in parser.calls:
        assert (repr(latest[call.index]), latest[call.index].id) == (repr(call), call.id)
    return "".join(texts), "".join(thoughts), parser.calls
