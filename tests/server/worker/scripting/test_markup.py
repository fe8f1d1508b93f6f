"""A rule's reasoning and tool calls are read back, in each family's format."""

import itertools
import json
import shutil
from dataclasses import replace

import pytest

from sglang_ref_server.worker.scripting.markup import Markup
from sglang_scheduler import AdminClient, Rule, SchedulerClient, ServerError
from sglang_scheduler.text._replies.table import entries
from sglang_scheduler.text._replies.writing import Setting
from tests.support.gateway import openai_client, user
from tests.support.reply_families import (
    ENTRIES,
    TOOLS,
    WELL_FORMED,
    outcome,
    outcome_of_message,
    outcome_of_rule,
    scripted_replies,
)
from tests.support.servers import serve

FAMILIES = [name for name in ENTRIES if name != "default"]
CALL = {"name": "note", "arguments": {"body": "é", "count": 2}}
PING = {"name": "ping", "arguments": {}}


@pytest.fixture(scope="module")
def sim():
    with (
        serve("sim", enable_admin=True) as server,
        AdminClient(server.address) as admin,
        SchedulerClient(server.address) as client,
    ):
        yield server.deployment, admin, client


def written(deployment, names, rule, setting=None):
    flags = {"tool_call_parser": names.get("tool_parser")}
    config = replace(deployment.config, reasoning_parser=names.get("reasoning_parser"), **flags)
    markup = Markup(Rule(**rule), [rule.get("text", "")], replace(deployment, config=config))
    (ids,) = markup.outputs(setting or Setting())
    return deployment.tokenizer.decode(ids[:-1], skip_special_tokens=False)


def read(result):
    (reply,) = result.completions
    calls = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
    return outcome({"reasoning": reply.reasoning or "", "text": reply.text, "calls": calls})


def test_tinys_markup(sim):
    _, admin, client = sim

    def said(prompt="hi", **options):
        result = client.generate(prompt, max_new_tokens=500, **options)
        return [bytes(each.token_ids[:-1]).decode() for each in result.completions]

    note = '<tool_call>\n{"name": "note", "arguments": {"body": "é", "count": 2}}\n</tool_call>'
    admin.script(Rule(reasoning="Hm.", text=["A", "B"], tool_calls=[CALL, CALL]))
    assert said(n=2) == [f"<think>Hm.</think>{text}{note}\n{note}" for text in "AB"]
    assert said("hi<think>\n") == [f"Hm.</think>A{note}\n{note}"]
    admin.script(Rule(tool_calls=[CALL]))
    assert said() + said("hi<think>") == [note, "</think>" + note]
    assert said(require_reasoning=True) == ["<think></think>" + note]
    (listed,) = said(json_schema={"type": "array"})
    assert json.loads(listed) == [{"name": "note", "parameters": CALL["arguments"]}]
    fitting = {"properties": {"body": {}, "count": {}, "extra": {}}, "required": ["body"]}
    assert said(json_schema=fitting) == ['{"body": "é", "count": 2}']
    for other in ({"properties": {"body": {}}}, fitting | {"required": ["extra"]}):
        assert said(json_schema=other) == [note]
    admin.script(Rule(text="As it is."))
    assert said("hi<think>") == ["As it is."]


@pytest.mark.parametrize("choice", ["auto", "required", "note"])
def test_the_client_reads_a_call_whether_or_not_it_forced_one(sim, choice):
    _, admin, client = sim
    admin.script(Rule(**(rule := {"reasoning": "Hm.", "tool_calls": [CALL]})))
    result = client.stream_chat(user("Go."), tools=TOOLS, tool_choice=choice).result()
    assert read(result) == outcome_of_rule(rule)


def test_what_would_be_misread_is_refused_by_name(sim):
    deployment, admin, _ = sim
    with pytest.raises(ServerError, match=r"rules\[0\]: reasoning would not be read back"):
        admin.script(Rule(reasoning="a</think>b"))
    cut = {"name": "note", "arguments": {"body": "a</arg_value>b"}}
    with pytest.raises(ValueError, match=r"^tool_calls would not be read back"):
        written(deployment, {"tool_parser": "glm47"}, {"tool_calls": [cut]})
    with pytest.raises(ValueError, match=r"^tool_calls has 2 entries, but .*gpt-oss"):
        written(deployment, {"tool_parser": "gpt-oss"}, {"tool_calls": [CALL, PING]})


@pytest.mark.parametrize("family", ["beam", "muse", "lfm2", "cohere_command4", "apertus2509"])
def test_a_familys_golden_reply_is_written_to_the_letter(sim, family):
    case = WELL_FORMED[f"{family}: a thought, text and two calls"]
    calls = [{key: call[key] for key in ("name", "arguments")} for call in case["calls"]]
    rule = {"reasoning": case["reasoning"], "text": case["text"], "tool_calls": calls}
    reply = written(sim[0], case, rule, Setting(open_thought=0 if "prompt" in case else None))
    assert reply.removesuffix("<|end|>") == case["reply"]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_the_client_and_the_openai_route_read_each_family_back(sim, family, tmp_path):
    """The template opens the family's own thought if the chat asks it to."""
    folder = shutil.copytree(sim[0].tokenizer_folder, tmp_path / "tokenizer")
    template = sim[0].tokenizer._template_source(None, has_tools=True)
    (folder / "chat_template.jinja").write_text(template + "{{- opener or '' }}")
    cases = list(scripted_replies(ENTRIES[family]))
    names = cases[0][0]
    flags = {"tool_call_parser": names["tool_parser"], "tokenizer_path": str(folder)}
    flags |= {"reasoning_parser": names["reasoning_parser"], "enable_admin": True, "http_port": 0}
    thinks = names["reasoning_parser"]
    openers = [each[0] for each in entry_named(family).thoughts] if thinks else []
    with (
        serve("sim", **flags) as server,
        AdminClient(server.address) as admin,
        SchedulerClient(server.address) as client,
        openai_client(f"{server.http_url}/v1") as openai,
    ):
        for (_, rule), opener in itertools.product(cases, ["", *openers]):
            admin.script(Rule(**rule))
            variables, chat = {"opener": opener}, {"messages": user("Go."), "tools": TOOLS}
            options = {**chat, **names, "template_variables": variables, "max_new_tokens": 2000}
            assert read(client.stream_chat(**options).result()) == outcome_of_rule(rule), opener
            extra = {"chat_template_kwargs": variables}
            answer = openai.chat.completions.create(model="sim", extra_body=extra, **chat)
            assert outcome_of_message(answer.choices[0].message) == outcome_of_rule(rule), opener


@pytest.mark.thorough
def test_each_family_is_written_and_read_back(sim):
    deployment, admin, client = sim
    for family in FAMILIES:
        names, rule = list(scripted_replies(ENTRIES[family]))[-1]
        admin.script(Rule(text=written(deployment, names, rule)))
        result = client.chat(user("Go."), tools=TOOLS, max_new_tokens=2000, **names)
        assert read(result) == outcome_of_rule(rule), family


def entry_named(name):
    return next(entry for entry in entries() if entry.name == name)
