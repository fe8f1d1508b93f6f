"""A format is chosen, and its markers get through decoding, in whole calls."""

import asyncio
import json
import shutil
import warnings

import pytest
from click.testing import CliRunner

from sglang_scheduler import AdminClient, AsyncSchedulerClient, Rule, SchedulerClient
from sglang_scheduler.cli import main
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._replies import probe
from tests.support.servers import serve

ASK = [{"role": "user", "content": "Go on."}]
TOOLS = [{"name": "note", "parameters": {"properties": {"count": {"type": "integer"}}}}]
TAGS = "<tool_call><function=note><parameter=count>7</parameter></function></tool_call>"
NOTED = [("note", {"count": 7})]
# Its markers are special tokens, and EOS is what closes a call.
OWN = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"<\|im_(?:start|begin)\|>(?P<name>\w+)\n",
            "close": "<|im_end|>",
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "tokenizer"
    shutil.copytree(tiny.deployment.tokenizer_folder, folder)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"response_template": OWN}))
    with serve(tokenizer_path=str(folder), enable_admin=True) as server:
        yield server


@pytest.fixture
def script(server):
    with AdminClient(server.address) as admin:
        yield lambda **rule: admin.script(Rule(**rule))


@pytest.fixture
def client(server):
    with SchedulerClient(server.address) as client:
        yield client


def calls_of(result):
    return [(call.name, call.arguments) for call in result.completions[0].tool_calls]


def test_the_servers_archive_brings_the_checkpoints_format(tiny, client, script):
    tokenizer = Tokenizer.load(tiny.deployment.tokenizer_folder)
    text = "So<|endoftext|>.<|im_start|>note\ncount: 7<|im_end|>"
    script(tokens=(ids := tokenizer.encode(text, add_special_tokens=False)))
    result = client.chat(ASK, tools=TOOLS)
    assert (result.completions[0].text, calls_of(result)) == ("So.", NOTED)
    assert calls_of(client.chat(ASK, tools=TOOLS, max_new_tokens=len(ids) - 1)) == []


def test_every_way_to_chat_takes_a_parsers_name(server, client, script):
    script(text=TAGS)
    options = {"tools": TOOLS, "tool_parser": "qwen3_coder"}

    async def chat():
        async with AsyncSchedulerClient(server.address) as client:
            return await client.chat(ASK, **options)

    with client.stream_chat(ASK, **options) as events:
        results = [events.result(), *client.generate_many([{"messages": ASK}], **options)]
    assert [calls_of(each) for each in (*results, asyncio.run(chat()))] == [NOTED] * 3
    assert client.chat(ASK, tools=TOOLS).completions[0].text == TAGS


def test_a_stop_string_closes_a_call(client, script):
    script(text=TAGS + "More")
    result = client.chat(ASK, tools=TOOLS, tool_parser="qwen3_coder", stop="</tool_call>")
    assert (result.completions[0].text, calls_of(result)) == ("", NOTED)


def test_a_prefill_can_leave_the_reply_in_a_thought(client, script):
    script(text=" see.</think>Yes")
    messages = [*ASK, {"role": "assistant", "content": "<think>Let me"}]
    (reply,) = client.chat(messages, continue_final_message=True).completions
    assert (reply.reasoning, reply.text) == (" see.", "Yes")


def test_the_commands_take_the_names(server, script, tmp_path):
    def run(*arguments, **options):
        return CliRunner().invoke(
            main, [*map(str, arguments), "--target", server.address], **options
        )

    script(text="<|channel>thought\nHm.<channel|>" + TAGS)
    flags = ["--tool-parser", "qwen3_coder", "--reasoning-parser", "gemma4"]
    chat = run("chat", *flags, "--option", f"tools={json.dumps(TOOLS)}", input="Go on.\n")
    assert chat.stdout.strip() == 'note({"count": 7})'
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"messages": ASK, "tools": TOOLS}))
    assert run("batch", source, "-o", output, *flags).exit_code == 0
    assert '"reasoning": "Hm."' in output.read_text()
    source.write_text(json.dumps({"messages": ASK, "tools": TOOLS, "tool_parser": "qwen3_coder"}))
    assert "0 answered, 1 done before" in run("batch", source, "-o", output, *flags[2:]).stderr
    refused = run("batch", source, "-o", output, "--tool-parser", "nonesuch")
    assert refused.exit_code == 2 and "qwen3_coder" in refused.stderr


@pytest.mark.parametrize("keyword", ["tool_parser", "reasoning_parser"])
def test_a_wrong_name_is_refused_with_the_right_ones(client, keyword):
    with pytest.raises(ValueError, match=f"{keyword} must be one of .*gemma4.*response_template"):
        client.chat(ASK, **{keyword: "gemma"})
    with pytest.raises(TypeError, match=f"{keyword} must be a string"):
        client.chat(ASK, **{keyword: 4})
    with pytest.raises(TypeError, match=f"{keyword} is only for chats"):
        client.generate("Go on.", **{keyword: "gemma4"})


def test_a_parser_is_refused_where_there_is_no_text(client):
    with pytest.raises(ValueError, match="decode=False cannot be combined with reasoning_parser"):
        client.chat(ASK, reasoning_parser="qwen3", decode=False)


def test_an_unknown_format_warns_and_is_probed_once(tiny, monkeypatch):
    probes = []
    monkeypatch.setattr(
        probe, "find_tools", lambda r, find=probe.find_tools: probes.append(r) or find(r)
    )
    options = {"tools": TOOLS, "max_new_tokens": 1}
    template = "{{ tools }}{% for m in messages %}{{ m.content }}{% endfor %}"
    with SchedulerClient(tiny.address) as client:
        with pytest.warns(UserWarning, match="tool_parser="):
            client.chat(ASK, chat_template=template, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            client.chat(ASK, chat_template=template, tool_parser="hermes", **options)
            client.chat(ASK, **options)
    assert len(probes) == 2
