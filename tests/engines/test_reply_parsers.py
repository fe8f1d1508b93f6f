"""Real SGLang's parsers read the golden replies as we do, under each name. No engine is started."""

import json

import pytest

from engines.install import install
from engines.launch import program
from engines.processes import run
from sglang_scheduler.text._replies.choice import Choice
from sglang_scheduler.text._replies.table import entries
from sglang_scheduler.text._replies.writing import Reply, Setting, Writer
from tests.support.paths import DOCS, ROOT
from tests.support.reply_families import (
    ENTRIES,
    TOOLS,
    WELL_FORMED,
    entry_of,
    outcome,
    outcome_of_rule,
    scripted_replies,
)

pytestmark = pytest.mark.services("sglang-1.0.1")

KINDS = "tool_parser", "reasoning_parser"
# SGLang 1.0.1 has no parser for OLMo, and has dropped the other two names.
OURS_ALONE = {("tool_parser", name) for name in ("olmo3", "glm45", "qwen25")}
NEEDS_TOKEN_IDS = ("tool_parser", "ergo")
STRIPS = "It strips the whitespace from a value."
DIFFERENCES = {
    "hermes: a closer inside a string": "It ends the call there.",
    "qwen3_coder: the prompt opened the thought": "It finds no thought without a name.",
    "hunyuan: markers with a suffix": "It learns the suffix from a tokenizer.",
    "xing4_0: a thought, text and two calls": STRIPS,
    "dots: a thought, text and two calls": STRIPS,
    "step3: a thought, text and two calls": STRIPS,
    "gpt-oss: the recipient before the channel": "It reads only the other order.",
    "inkling: a call comes first": "It leaves the tool's name in the text.",
    "cohere_command4: a thought, text and two calls": "It drops what follows the text.",
    "apertus2509: the turn ends without the suffix": "It demands the suffix.",
}
ALWAYS_OPENED = ("k2_horizon", "think")  # Its parsers take the prompt to have opened a thought.
NEEDS_A_SPACE = "It demands a space between the two markers of the opener."
SCRIPTED_DIFFERENCES = {
    "gpt-oss: tool_calls": "Its tool parser alone finds no call that begins the reply.",
    "inkling: tool_calls": DIFFERENCES["inkling: a call comes first"],
    "interns1: tool_calls": NEEDS_A_SPACE,
    "interns1: reasoning, text, tool_calls": NEEDS_A_SPACE,
    "cohere_command4: reasoning, text, tool_calls": "It drops what follows the text.",
}


def under_each_name(name, case):
    entry = entry_of(name)
    # SGLang's parsers are shown the stop token only where it closes a call.
    stop = case.get("stop", "")
    case = case | {"reply": case["reply"] + stop * (stop in json.dumps(entry).replace("\\", ""))}
    yield case
    for kind in KINDS:
        if case.get(kind) in (names := entry[f"{kind}s"]):
            yield from (case | {kind: other} for other in names if other != case[kind])


def read_by_sglang(service, cases, folder):
    asked, answered = folder / "asked.json", folder / "answered.json"
    asked.write_text(json.dumps({"tools": TOOLS, "cases": cases}))
    python, script = program(install(service.release), "python"), "tests/support/sglang_parsers.py"
    run(python, "-I", ROOT / script, asked, answered, log=folder / "log")
    return json.loads(answered.read_text())


def test_sglang_agrees_and_each_of_its_names_is_ours_or_listed_as_left_out(service, tmp_path):
    cases = [
        case
        for golden in WELL_FORMED.items()
        for case in under_each_name(*golden)
        if ("tool_parser", case.get("tool_parser")) not in {*OURS_ALONE, NEEDS_TOKEN_IDS}
    ]
    answer = read_by_sglang(service, cases, tmp_path)

    pairs = zip(cases, answer["outcomes"], strict=True)
    assert {case["name"] for case, got in pairs if outcome(case) != outcome(got)} == {*DIFFERENCES}

    theirs = {(kind, name) for kind in KINDS for name in answer[f"{kind}s"]}
    ours = {(kind, name) for kind in KINDS for e in ENTRIES.values() for name in e[f"{kind}s"]}
    assert ours - theirs == OURS_ALONE
    page = (DOCS / "reference" / "reply-formats.md").read_text("utf-8")
    assert [name for name in theirs - ours if '`{}="{}"`'.format(*name) not in page] == []


def scripted_cases():
    for entry in entries()[:-1]:
        writer = Writer(choice := Choice(entry, entry, (), True), choice, entry.forced)
        for names, rule in scripted_replies(ENTRIES[entry.name]):
            if ("tool_parser", names["tool_parser"]) in {*OURS_ALONE, NEEDS_TOKEN_IDS}:
                continue
            reply = Reply(rule.get("reasoning"), rule.get("text", ""), rule.get("tool_calls", ()))
            case, setting = {"name": f"{entry.name}: {', '.join(rule)}", **names}, Setting()
            if entry.name in ALWAYS_OPENED:
                case["prompt"], setting = entry.thoughts[0][0], Setting(open_thought=0)
            elif reply.reasoning is None:  # Some of its parsers assume a thought.
                del case["reasoning_parser"]
            stop = writer.calls_stop if reply.calls else None
            yield case | {"reply": writer.write(reply, setting) + (stop or "")}, rule


def test_sglang_reads_what_rules_write(service, tmp_path):
    cases, rules = zip(*scripted_cases(), strict=True)
    found = zip(cases, rules, read_by_sglang(service, cases, tmp_path)["outcomes"], strict=True)
    differing = {case["name"] for case, rule, got in found if outcome(got) != outcome_of_rule(rule)}
    assert differing == {*SCRIPTED_DIFFERENCES}
