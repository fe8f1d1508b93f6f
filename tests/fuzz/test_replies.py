"""No cut changes how a reply is read, and our matcher agrees with Python's."""

import itertools
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_scheduler.text._replies.fields import read_template
from sglang_scheduler.text._replies.pattern import Pattern
from sglang_scheduler.text._replies.scanner import UNDECIDED, Scanner
from tests.fuzz.messages import JSON
from tests.support.replies import cuts_of, read, reading_of

pytestmark = pytest.mark.thorough

GOLDEN = json.loads((Path(__file__).parents[1] / "golden" / "replies.json").read_bytes())
CASES = [*GOLDEN["rules"], *GOLDEN["families"]]
TEMPLATES = [case["response_template"] for case in CASES if "response_template" in case]
NOISE = st.text(" \n\\\"'{}[]()<>/|,:=aé🙂", max_size=4)


@st.composite
def damaged(draw, reply):
    """Splice parts of a reply, which hold its own markers, with noise."""
    place = st.integers(0, len(reply))
    part = st.tuples(place, place).map(lambda ends: reply[min(ends) : max(ends)])
    text = reply * draw(st.integers(1, 2))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(part | NOISE) + text[at + draw(st.sampled_from([0, 1, 5, 999])) :]
    return text


@settings(max_examples=150)
@given(st.sampled_from(CASES), st.data(), st.integers(0, 99))
def test_no_cut_changes_a_reply(case, data, seed):
    reply = data.draw(damaged(case["reply"]))
    _, reading = reading_of(case, GOLDEN["tools"])
    outcomes = []
    for pieces in cuts_of(reply, seed):
        parser = reading.parser(require_reasoning=case.get("require_reasoning", False))
        text, reasoning, calls = read(parser, pieces, case.get("stop", ""))
        outcomes.append((text, reasoning, json.dumps([[c.name, c.arguments] for c in calls])))
    assert outcomes == outcomes[:1] * len(outcomes)


def regexes():
    """What is repeated is never empty, since libraries disagree about that."""
    solid = st.sampled_from(["a", "b", "ab", ".", "[^a]", r"\s", r"\<"])
    sign = st.sampled_from(["*", "+", "?", "*?", "+?", "??", "{2}", "{1,2}", "{,2}?"])

    def grown(inner):
        return st.one_of(
            st.builds("(?:{}|{})".format, inner, inner),
            st.builds("{}{}".format, inner, inner),
            st.builds("(?:{}{}){}".format, solid, inner, sign),
            st.builds("(?{}{})".format, st.sampled_from("=!"), inner),
        )

    leaf = solid | st.builds("{}{}".format, solid, sign) | st.sampled_from(["", r"\Z"])
    return st.recursive(leaf, grown, max_leaves=6)


@settings(max_examples=150)
@given(regexes(), regexes(), st.text("ab< ", max_size=10))
def test_a_growing_text_is_matched_as_python_matches_the_whole(first, second, text):
    source = f"(?P<first>{first}){second}"
    ours, theirs, scanner = Pattern(source), re.compile(source, re.DOTALL), Scanner()
    for at in range(len(text) + 1):
        scanner.extend(text[len(scanner.text) : at])
        while (match := scanner.match(ours, at)) is UNDECIDED:
            scanner.is_whole = scanner.text == text
            scanner.extend(text[len(scanner.text) :][:1])
        expected = theirs.match(text, at)
        found = match and (match.end, scanner.groups(match))
        assert found == (expected and (expected.end(), expected.groupdict()))


def places(value):
    for key in list(value) if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=60)
@given(st.sampled_from(TEMPLATES), st.integers(0, 99), JSON | st.text("()[]{}?*+|\\P<>=!a1,^$"))
def test_a_damaged_template_is_refused_or_reads_every_reply(template, index, value):
    template = json.loads(json.dumps(template))
    holder, key = next(itertools.islice(itertools.cycle(list(places(template))), index, None))
    holder[key] = value
    try:
        read_template(template)
    except ValueError:
        return
    _, reading = reading_of({"response_template": template}, GOLDEN["tools"])
    for reply in (case["reply"] for case in CASES if "response_template" in case):
        assert read(reading.parser(), [reply])[:2] == read(reading.parser(), list(reply))[:2]
