"""The table's entries are in transformers' format, have golden replies, and are on their page."""

import re

import pytest
from transformers.utils.chat_parsing.response_parser import parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from tests.support.paths import DOCS
from tests.support.reply_families import ENTRIES, TOOLS, WELL_FORMED, entry_of, outcome

FAMILIES = {name: entry for name, entry in ENTRIES.items() if name != "default"}
NO_BRACKETS = "It demands brackets around a list of Python calls."
BEYOND_TRANSFORMERS = {
    "hermes: a closer inside a string": "It ends the call there, and finds no JSON.",
    "olmo3: text and two calls": NO_BRACKETS,
    "olmo3: a string that looks like more arguments": NO_BRACKETS,
}


def read_by_transformers(name):
    case, template = WELL_FORMED[name], entry_of(name)["response_template"]
    message = parse_response(case["reply"], template, prefix=case.get("prompt", ""), tools=TOOLS)
    # It gathers calls by field, and a field may hold a list of them.
    regions = [each for key in message if key.startswith("tool_calls") for each in message[key]]
    calls = [call for each in regions for call in (each if isinstance(each, list) else [each])]
    functions = [call["function"] for call in calls]
    return {
        "reasoning": message.get("thinking", ""),
        "text": message.get("content", ""),
        "calls": [{"arguments": function.get("parameters")} | function for function in functions],
    }


def test_transformers_loads_each_entry():
    for entry in ENTRIES.values():
        assert load_response_template(entry["response_template"]).implicit == "content"


@pytest.mark.parametrize("name", [name for name in WELL_FORMED if name not in BEYOND_TRANSFORMERS])
def test_transformers_reads_a_golden_reply_as_we_do(name):
    assert outcome(read_by_transformers(name)) == outcome(WELL_FORMED[name])


@pytest.mark.parametrize("name", BEYOND_TRANSFORMERS)
def test_transformers_cannot_read_an_exception(name):
    with pytest.raises(ValueError, match=r"could not parse|expected '\['"):
        read_by_transformers(name)


@pytest.mark.parametrize(("kind", "part"), [("tool", "calls"), ("reasoning", "reasoning")])
def test_each_entry_has_a_golden_reply_for_what_it_has_names_for(kind, part):
    shown = {case.get(f"{kind}_parser") for case in WELL_FORMED.values() if part in case}
    lists = (entry[f"{kind}_parsers"] for entry in FAMILIES.values())
    assert [names for names in lists if names and shown.isdisjoint(names)] == []


@pytest.mark.parametrize("kind", ["tool_parsers", "reasoning_parsers"])
def test_a_name_picks_one_entry(kind):
    names = [name for entry in ENTRIES.values() for name in entry[kind]]
    assert len(names) == len(set(names))


def test_the_page_lists_each_entry_with_its_names():
    page = (DOCS / "reference" / "reply-formats.md").read_text("utf-8")
    section = page.split("\n## Families\n")[1].split("\n#")[0]
    rows = [line.split("|") for line in section.splitlines() if line.startswith("|")][2:]
    listed = [[re.findall("`([^`]+)`", cell) for cell in row[2:4]] for row in rows]
    assert listed == [[e["tool_parsers"], e["reasoning_parsers"]] for e in FAMILIES.values()]
