"""Reasoning and tool calls come out the same however the text is cut."""

import random

import pytest

from sglang_scheduler.text._replies.parser import ChatParser

F = ("f", {"a": 'x}"{\\', "b": [1, {}]})
ARGS = r'{"a": "x}\"{\\", "b": [1, {}]}'
HERMES = f'<tool_call>\n{{"name": "f", "arguments": {ARGS}}}\n</tool_call>'
BARE = f'{{"name": "f", "parameters": {ARGS}}}'
CASES = [
    ("Plain <b> [1] text <tool", None, "", []),
    (f"Sure.{HERMES}\n{HERMES} Done", "Sure.Done", "", [F, F]),
    (f"<think>a </b></think>\n\n{HERMES}", "", "a </b>", [F]),
    (" <think>never ends</thi", "", "never ends</thi", []),
    ("No <think>here</think>", None, "", []),
    (f"<|python_tag|>{BARE}; {BARE}", "", "", [F, F]),
    (f" {BARE}", "", "", [F]),
    (f"[ {BARE} , {BARE} ]", "", "", [F, F]),
    (f'Hm[TOOL_CALLS] [{{"name": "f", "arguments": {ARGS}, "id": "1"}}]', "Hm", "", [F]),
    (f"[TOOL_CALLS]f[ARGS]{ARGS}[TOOL_CALLS]g[ARGS]{{}}", "", "", [F, ("g", {})]),
    ('<tool_call>{"name": "other"}</tool_call>', "", "", [("other", {})]),
    ('<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", "", [("f", {})]),
    ('{"name": "Ada", "parameters": {}}', None, "", []),
    ('[{"answer": 4}]', None, "", []),
    ("<tool_call>{oops}</tool_call> and <tool_call>none</tool_call>", None, "", []),
    (f"[{BARE},{BARE[:30]}", BARE[:30], "", [F]),
]


def read(pieces, names=("f", "g")):
    reader = ChatParser(names, thinking=False)
    steps = [reader.push(piece, final=False) for piece in pieces] + [reader.push("", final=True)]
    texts, thoughts, grown = zip(*steps, strict=True)
    calls = [(call.name, call.arguments) for call in reader.calls]
    return "".join(texts), "".join(thoughts), calls, [call for step in grown for call in step]


@pytest.mark.parametrize(("output", "text", "reasoning", "calls"), CASES)
def test_a_reply_is_split(output, text, reasoning, calls):
    chance = random.Random(0)
    for count in (0, 1, 2, 5, 9, len(output)):
        cuts = [0, *sorted(chance.sample(range(len(output)), count)), len(output)]
        pieces = [output[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        assert read(pieces)[:3] == (output if text is None else text, reasoning, calls)


def test_arguments_grow():
    grown = read(
        ["<tool_call>", '{"name": "f", ', '"arguments": {"a": "he', "llo", '", "b": tr', "ue}}"]
    )[3]
    assert [call.arguments for call in grown] == [
        {"a": "he"},
        {"a": "hello"},
        {"a": "hello", "b": True},
    ]
    assert len({call.id for call in grown}) == 1


def test_without_tools_a_call_is_text():
    assert read([HERMES], names=())[:3] == (HERMES, "", [])


def test_quoted_arguments_that_nest_too_deeply_are_not_a_call():
    text = '<tool_call>{"name": "f", "arguments": "' + "[" * 100_000 + '"}</tool_call>'
    reader = ChatParser(("f",), thinking=False)
    assert reader.push(text, final=True)[0] == text
    assert not reader.calls
