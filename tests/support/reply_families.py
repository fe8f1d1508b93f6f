"""The table of reply formats, and the golden replies of its entries."""

import json

from tests.support.paths import ROOT

_TABLE = ROOT / "python" / "client" / "sglang_scheduler" / "text" / "reply_formats.json"
_GOLDEN = json.loads((ROOT / "tests" / "golden" / "replies.json").read_text("utf-8"))

PARSERS = "tool_parser", "reasoning_parser"
ENTRIES = {entry["name"]: entry for entry in json.loads(_TABLE.read_text("utf-8"))["formats"]}
REPLIES = {case["name"]: case for case in _GOLDEN["families"]}
# The others are text that only looks like a call, where no other parser is a guide.
WELL_FORMED = {name: case for name, case in REPLIES.items() if {"calls", "reasoning"} & set(case)}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": parameters}}
    for name, parameters in _GOLDEN["tools"].items()
]


def entry_of(name):
    """A golden reply's name begins with its entry's."""
    return ENTRIES[name.partition(":")[0]]


def outcome(case):
    """Other parsers differ from ours in the whitespace that they leave around the text."""
    calls = [[call["name"], call["arguments"]] for call in case.get("calls", [])]
    return case.get("reasoning", "").strip(), case.get("text", "").strip(), calls


def scripted_replies(entry):
    """Yields the parsers' names and a rule's keywords, for each kind of reply that a family has."""
    names = {kind: next(iter(entry[f"{kind}s"]), None) for kind in PARSERS}
    arguments = {"body": '7 "é"\nx', "count": 2, "extra": {"k": [True, None, "v"]}}
    calls = [{"name": "note", "arguments": arguments}, {"name": "ping", "arguments": {}}]
    calls = calls if "separator" in entry.get("forced", {}) else calls[:1]
    thought = {"reasoning": "Hm.\nSo."} if names["reasoning_parser"] else {}
    if thought:
        yield names, {**thought, "text": "Sure."}
    if names["tool_parser"]:
        yield names, {"tool_calls": calls[:1]}
        yield names, {**thought, "text": "Sure.", "tool_calls": calls}


def outcome_of_rule(rule):
    return outcome(rule | {"calls": rule.get("tool_calls", [])})


def outcome_of_message(message):
    """Takes a message of the OpenAI SDK."""
    functions = (call.function for call in message.tool_calls or ())
    calls = [{"name": each.name, "arguments": json.loads(each.arguments)} for each in functions]
    thought = getattr(message, "reasoning_content", None)
    return outcome({"reasoning": thought or "", "text": message.content or "", "calls": calls})
