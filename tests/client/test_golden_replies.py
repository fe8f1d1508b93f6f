"""The replies that both clients must read alike, however they are cut."""

import json
from pathlib import Path

import pytest

from sglang_scheduler import TokenizerError
from sglang_scheduler.text._chat import Chat
from tests.support.replies import cuts_of, read, reading_of, tokenizer_of

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "replies.json").read_bytes())
CASES = [*GOLDEN["rules"], *GOLDEN["templates"], *GOLDEN["families"]]


def test_the_version_is_known():
    assert GOLDEN["version"] == 1


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_reply_is_read(case):
    choice, reading = reading_of(case, GOLDEN["tools"])
    if "chosen" in case:
        assert [choice.tools.name, choice.reasoning.name] == case["chosen"]
    expected = case.get("calls", [])
    for pieces in cuts_of(case["reply"]):
        parser = reading.parser(require_reasoning=case.get("require_reasoning", False))
        text, reasoning, calls = read(parser, pieces, case.get("stop", ""))
        assert (text, reasoning) == (case.get("text", ""), case.get("reasoning", "")), pieces
        # As JSON, 1 differs from 1.0 and from true.
        found = json.dumps([[call.name, call.arguments] for call in calls])
        assert found == json.dumps([[call["name"], call["arguments"]] for call in expected])
        for call, wanted in zip(calls, expected, strict=True):
            assert call.id and call.id == wanted.get("id", call.id)


def test_keeping_spaces_changes_nothing_but_whitespace():
    for case in CASES:
        _, reading = reading_of(case, GOLDEN["tools"])
        thinking = case.get("require_reasoning", False)
        parser = reading.parser(require_reasoning=thinking, keeps_spaces=True)
        *found, calls = read(parser, [case["reply"]], case.get("stop", ""))
        for ours, key in zip(found, ("text", "reasoning"), strict=True):
            assert "".join(ours.split()) == "".join(case.get(key, "").split()), case["name"]
        assert [call.name for call in calls] == [call["name"] for call in case.get("calls", [])]


@pytest.mark.parametrize("case", GOLDEN["refused"], ids=lambda case: case["error"])
def test_a_bad_template_is_refused(case):
    tokenizer = tokenizer_of(response_template=case["response_template"])
    with pytest.warns(UserWarning, match="response_template is unusable") as warned:
        choice = Chat(messages=[], tools=None, variables={}).choice(tokenizer)
    assert case["error"] in str(warned[0].message)
    assert choice.tools.name == "default"
    chat = Chat(messages=[], tools=None, variables={}, tool_parser="response_template")
    with pytest.raises(TokenizerError, match="tool_parser") as raised:
        chat.choice(tokenizer)
    assert case["error"] in str(raised.value)
