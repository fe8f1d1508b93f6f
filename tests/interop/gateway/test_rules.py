"""Rules and the journal, behind the real smg."""

import pytest

from sglang_ref_server.testing import Rule
from tests.support import gateway
from tests.support.reply_families import (
    ENTRIES,
    TOOLS,
    outcome_of_message,
    outcome_of_rule,
    scripted_replies,
)


def test_a_gateway_retries_a_scripted_fault_and_passes_on_the_scripted_text(sglang_server):
    with gateway.smg("--worker-urls", gateway.url(sglang_server)) as smg:
        sglang_server.script(
            Rule(times=1, status="UNAVAILABLE"), Rule(prompt_contains="weather", text="Sunny.")
        )
        reply = smg.openai.chat.completions.create(model="sim", messages=gateway.user("weather?"))
    assert reply.choices[0].message.content == "Sunny."
    assert [call.outcome for call in sglang_server.journal.wait_for(2)] == ["fault", "finished"]


@pytest.mark.parametrize(
    ("family", "tool_parser", "reasoning_parser"),
    [
        ("hermes", "qwen", "qwen3"),
        pytest.param("glm47", "glm47_moe", "glm45", marks=pytest.mark.slow),
        pytest.param("kimi_k2", "kimik2", "qwen3", marks=pytest.mark.slow),
        pytest.param("deepseekv31", "deepseek31", "qwen3", marks=pytest.mark.slow),
    ],
)
def test_a_gateways_parsers_read_a_scripted_thought_and_calls(
    sglang_server_factory, family, tool_parser, reasoning_parser
):
    names, rule = list(scripted_replies(ENTRIES[family]))[-1]
    server = sglang_server_factory(tool_call_parser=names["tool_parser"])
    parsers = "--tool-call-parser", tool_parser, "--reasoning-parser", reasoning_parser
    with gateway.smg("--worker-urls", gateway.url(server), *parsers) as smg:

        def ask(choice):
            chat = {"messages": gateway.user("Go."), "tools": TOOLS, "tool_choice": choice}
            reply = smg.openai.chat.completions.create(model="sim", **chat)
            return outcome_of_message(reply.choices[0].message)

        server.script(Rule(**rule))
        assert ask("auto") == outcome_of_rule(rule)
        server.script(Rule(**(rule := {"tool_calls": rule["tool_calls"][:1]})))
        assert ask("required") == outcome_of_rule(rule)
        assert ask({"type": "function", "function": {"name": "note"}}) == outcome_of_rule(rule)
