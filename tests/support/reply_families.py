"""The table of reply formats, and the golden replies of its entries."""

import json

from tests.support.paths import ROOT

_TABLE = ROOT / "python" / "client" / "sglang_scheduler" / "text" / "reply_formats.json"
_GOLDEN = json.loads((ROOT / "tests" / "golden" / "replies.json").read_text("utf-8"))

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
