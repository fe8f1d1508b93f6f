"""The work of reading a reply is linear in its length, whatever the reply or the format."""

import pytest

from sglang_scheduler.text._replies.contents import Content
from sglang_scheduler.text._replies.scanner import Scanner
from tests.support.replies import read, reading_of

TOOLS = {"f": {"properties": {"a": {"type": "string"}}}}
TAGS = {"tool_parser": "qwen3_coder"}


def own(pattern):
    thinking = {"open_pattern": pattern, "close": "</t>", "repeats": True}
    fields = {"thinking": thinking, "content": {}}
    return {"response_template": {"start_anchor": "<bot>", "fields": fields}}


@pytest.mark.parametrize(
    ("case", "start", "unit", "end"),
    [
        ({}, "", "<tool_call>", ""),
        ({}, "", '<tool_call>{"a": [', ""),
        ({}, "", "[TOOL_CALLS]fff", ""),
        ({}, "<tool_call>", " " * 8, "x"),
        ({}, '<tool_call>{"name": "f"}', " " * 8, "x"),
        ({}, '<tool_call>{"name": "f", "arguments": {"a": "', "x}]> " * 8, '"}}'),
        ({}, "", '<tool_call>{"name": "f"}</tool_call>', ""),
        (TAGS, "", "<tool_call><function=f><parameter=a>", ""),
        (TAGS, "<tool_call><function=f>", "<parameter=a>x", "</function></tool_call>"),
        (TAGS, "<tool_call><function=f>", "<parameter=a>x</parameter>", "</function></tool_call>"),
        (TAGS, "", "<tool_call><function=f><parameter=a></function></tool_call>", ""),
        ({"tool_parser": "gemma4"}, "<|tool_call>call:f{", 'a:<|"|>x<|"|>,', ""),
        (own("(a*)*(a|aa)+b"), "", "aaaa", ""),
        (own("(?=.*?z)b"), "", "aaaa", "z"),
        (own("a(?=.*z)b"), "", "aaaa", "z"),
    ],
)
def test_the_work_grows_as_the_reply_does(case, start, unit, end, monkeypatch):
    """The work is the matcher's steps, and the characters that content parsers are given."""
    scanners, lengths = [], []
    make, parse = Scanner.__init__, Content.parse

    def counted_make(self, *args, **kwargs):
        scanners.append(self)
        make(self, *args, **kwargs)

    def counted_parse(self, text, **kwargs):
        lengths.append(len(text))
        return parse(self, text, **kwargs)

    _, reading = reading_of(case, TOOLS)
    monkeypatch.setattr(Scanner, "__init__", counted_make)
    monkeypatch.setattr(Content, "parse", counted_parse)
    work = []
    for count in (250, 1000):
        del scanners[:], lengths[:]
        read(reading.parser(), [start, *[unit] * count, end])
        work.append(sum(each.steps for each in scanners) + sum(lengths))
    assert 0 < work[1] < 5 * work[0]


def test_a_regex_that_is_linear_but_too_slow_leaves_the_rest_as_text():
    _, reading = reading_of(own("(?:a?){400}b"), TOOLS)
    with pytest.warns(UserWarning, match="too slow"):
        assert read(reading.parser(), ["x", "a" * 500, "b"])[0] == "x" + "a" * 500 + "b"
