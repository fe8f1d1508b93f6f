"""The constraints of tests/golden/forced.json, which Go must send as well."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

from sglang_scheduler import ServerInfo
from sglang_scheduler._calls.server_profile import ServerProfile
from sglang_scheduler._calls.steps import Once
from sglang_scheduler._input.request import parse_chat
from sglang_scheduler._wire.dialects import DIALECTS
from sglang_scheduler._wire.registry import codec_for
from sglang_scheduler.text import Tokenizer

GOLDEN = Path(__file__).parents[1] / "golden"
TABLE = json.loads((GOLDEN / "forced.json").read_text("utf-8"))


def run(routine, info):
    """Take a routine's steps here. The only call that it makes is GetServerInfo."""
    answer = None
    while True:
        try:
            step = routine.send(answer)
        except StopIteration as end:
            return end.value
        answer = (
            run(step.routine, info)
            if isinstance(step, Once)
            else step()
            if callable(step)
            else info
        )


def sent(case):
    protocol = case.get("protocol", "sglang")
    options = {"tools": [TABLE["tools"][name] for name in case["tools"]], **case["options"]}
    options["chat_template"] = TABLE["templates"][case["template"]]
    request = parse_chat([{"role": "user", "content": "abc"}], options, stream=False)
    profile = ServerProfile(Tokenizer.load(GOLDEN / "tokenizer.json"), protocol)
    info = Mock(spec=ServerInfo, server_args=case.get("server_args", {}), extensions=[])
    request, _ = run(profile._prompt(codec_for(DIALECTS[protocol]), request), info)
    texts = {name: getattr(request, name) for name in ("structural_tag", "json_schema")}
    found = {name: json.loads(text) for name, text in texts.items() if text}
    return found | ({"require_reasoning": True} if request.require_reasoning else {})


@pytest.mark.parametrize("case", TABLE["cases"], ids=lambda case: case["name"])
def test_the_constraint_is_sent(case):
    assert TABLE["version"] == 1
    # As text, since the order of a schema's properties is the order in which they are written.
    assert json.dumps(sent(case)) == json.dumps(case["sent"])
