"""With no parser named, what each of trl's chat templates writes is read back, and replayed."""

import dataclasses
from collections import deque

import pytest

from sglang_scheduler import Completion
from sglang_scheduler._input.request import parse_chat
from sglang_scheduler._output.demux import Demux
from sglang_scheduler._output.update import Finish, Update
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._replies.writing import Reply
from tests.support.template_turns import (
    EXCEPTIONS,
    MESSAGES,
    PADS_ITS_TEXT,
    TOOLS,
    special_tokens,
    turns,
    typed,
    ways_to_send,
)
from tests.support.trl_templates import templates, write_folder

# This writes no call, though its source names `tool_calls`.
ONLY_PASSES_CALLS_ON = {"mistral_v2"}


def chat_request(messages, turn, tools, **variables):
    options = {"tools": tools, "template_variables": turn.variables | variables}
    return parse_chat(messages, options, stream=True)


def read(tokenizer, turn, messages):
    request = chat_request(MESSAGES, turn, TOOLS if turn.calls else None)
    reading = request.prompt.reading(tokenizer, turn.prompt)
    events = deque()
    demux = Demux(dataclasses.replace(request, reading=reading), tokenizer, events)
    for ids in messages:
        demux.feed(Update(0, ids, [], 1, 0, None, None))
    stop = tokenizer.encode(turn.stop, add_special_tokens=False)
    demux.feed(Update(0, stop, [], 1, 0, None, Finish("stop", *stop)))
    *deltas, completion = events
    assert isinstance(completion, Completion)
    assert "".join(delta.text for delta in deltas) == completion.text
    assert "".join(delta.reasoning for delta in deltas) == (completion.reasoning or "")
    return completion


def calls_of(completion):
    return typed([{"name": c.name, "arguments": c.arguments} for c in completion.tool_calls])


def replayed(tokenizer, turn, message):
    chat = chat_request([*MESSAGES, message], turn, TOOLS, add_generation_prompt=False).prompt
    # The client refuses tools that the template would leave out of the prompt.
    shows_tools = TOOLS[0]["function"]["name"] in turn.prompt
    return dataclasses.replace(chat, tools=chat.tools if shows_tools else None).render(tokenizer)


def tokenizer_of(template, folder):
    return Tokenizer.load(write_folder(template, folder, special_tokens=special_tokens(template)))


def check(template, folder):
    tokenizer, written = tokenizer_of(template, folder), turns(template)
    assert "answer" in written
    has_calls = "tool_calls" in templates()[template] and template not in ONLY_PASSES_CALLS_ON
    assert ("call" in written) == has_calls
    for turn in written.values():
        for messages in ways_to_send(tokenizer, turn):
            completion = read(tokenizer, turn, messages)
            assert completion.text.strip() == turn.text
            assert (completion.reasoning or "") == turn.reasoning
            assert calls_of(completion) == typed(turn.calls)
        message = completion.to_message()
        if template in PADS_ITS_TEXT:
            assert replayed(tokenizer, turn, message) != turn.finished
            message["content"] = message["content"].strip()
        assert replayed(tokenizer, turn, message) == turn.finished


@pytest.mark.filterwarnings("error")
def test_each_template_is_read_back_and_replayed(tmp_path):
    failures = {}
    for template in templates():
        try:
            check(template, tmp_path / template)
        except AssertionError as error:
            failures[template] = str(error)
    assert len(templates()) == 108
    assert not failures, "\n".join(map("{0[0]}: {0[1]}".format, failures.items()))


@pytest.mark.parametrize("template", EXCEPTIONS)
def test_an_exception_is_needed_and_its_call_stays_in_the_text(template, tmp_path):
    tokenizer = tokenizer_of(template, tmp_path)
    turn = turns(template, with_exceptions=False)["call"]
    completion = read(tokenizer, turn, next(ways_to_send(tokenizer, turn)))
    assert not completion.tool_calls
    assert turn.calls[0]["arguments"]["body"] in completion.text


def check_rules(template, folder):
    tokenizer = tokenizer_of(template, folder)
    for turn in turns(template).values():
        chat = chat_request(MESSAGES, turn, TOOLS if turn.calls else None).prompt
        writer = chat.writer(tokenizer)
        reply = Reply(turn.reasoning or None, turn.text, turn.calls)
        writer.check(reply)
        text = writer.write(reply, writer.setting_after(turn.prompt[-256:]))
        completion = read(tokenizer, turn, [tokenizer.encode(text, add_special_tokens=False)])
        assert (completion.reasoning or "", completion.text.strip()) == (turn.reasoning, turn.text)
        assert calls_of(completion) == typed(turn.calls)


@pytest.mark.slow
def test_what_a_rule_writes_for_each_template_is_read_back(tmp_path):
    failures = {}
    for template in templates():
        try:
            check_rules(template, tmp_path / template)
        except (AssertionError, ValueError) as error:
            failures[template] = str(error)
    assert not failures, "\n".join(map("{0[0]}: {0[1]}".format, failures.items()))
