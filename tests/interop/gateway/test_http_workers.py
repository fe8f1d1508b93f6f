"""smg in front of workers that it reaches over HTTP, as it would reach SGLang's own server."""

import contextlib

import openai
import pytest

from sglang_scheduler import AdminClient
from sglang_scheduler.script import Rule
from tests.support.gateway import LETTERS, chat, direct_chat, smg, user
from tests.support.servers import eventually, serve

PROMPT = "Name a colour."


@pytest.fixture(scope="module")
def shared():
    with contextlib.ExitStack() as stack:
        flags = {"http_port": 0, "enable_admin": True, "served_model_name": "tiny"}
        workers = [stack.enter_context(serve(**flags)) for _ in range(2)]
        urls = [each.http_url for each in workers]
        gateway = stack.enter_context(smg("--policy", "round_robin", "--worker-urls", *urls))
        gateway.admins = [stack.enter_context(AdminClient(each.address)) for each in workers]
        yield gateway


@pytest.fixture
def gateway(shared):
    yield shared
    for admin in shared.admins:
        admin.reset()


def test_chats_are_spread_over_the_workers_and_answered_as_over_grpc(gateway, direct):
    expected = direct_chat(direct, PROMPT).completions[0].text
    assert chat(gateway, PROMPT).choices[0].message.content == expected
    chunks = chat(gateway, PROMPT, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == expected
    assert [len(admin.journal) for admin in gateway.admins] == [1, 1]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_generate_and_completions_pass_through(gateway, direct):
    options = {"temperature": 0, "regex": LETTERS}
    (expected,) = direct.generate(PROMPT, max_new_tokens=6, **options).completions
    body = {"model": "tiny", "text": PROMPT, "sampling_params": {"max_new_tokens": 6, **options}}
    assert gateway.call("/generate", body)["output_ids"] == expected.token_ids
    reply = gateway.openai.completions.create(
        model="tiny", prompt=PROMPT, max_tokens=6, extra_body=options
    )
    assert reply.choices[0].text == expected.text


def test_the_worker_parses_calls_and_reasoning(gateway):
    for admin in gateway.admins:
        admin.script(Rule(text='<think>hm</think><tool_call>{"name": "now"}</tool_call>'))
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]
    reply = gateway.openai.chat.completions.create(model="tiny", messages=user(PROMPT), tools=tools)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.tool_calls[0].function.name) == ("hm", "now")


def test_a_workers_refusal_reaches_the_caller(gateway):
    with pytest.raises(openai.BadRequestError, match="regex"):
        chat(gateway, PROMPT, regex="(")


def test_the_gateway_reads_the_workers_model_and_load(gateway):
    workers = gateway.call("/workers")["workers"]
    assert [(each["model_id"], each["connection_mode"]) for each in workers] == [
        ("tiny", "http")
    ] * 2
    assert [each.id for each in gateway.openai.models.list()] == ["tiny"]
    eventually(lambda: len(gateway.call("/get_loads")["loads"]) == 2)
    assert [each["max_running_requests"] for each in gateway.call("/get_loads")["loads"]] == [
        256
    ] * 2
