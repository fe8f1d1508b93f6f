"""Chats with images, in Gemma's and Llama 4's own templates, through each client and route."""

import contextlib
import json
import subprocess
from functools import cache

import pytest
from transformers.models.llama4 import processing_llama4

from sglang_scheduler import SchedulerClient
from tests.support import trl_templates
from tests.support.gateway import LETTERS, openai_client
from tests.support.http import post
from tests.support.oracle import TOLERANCE
from tests.support.pictures import picture
from tests.support.servers import serve
from tests.support.zoo_checks import Reference
from tests.support.zoo_gemma import Seer
from tests.support.zoo_qwen import answer, data_url

IMAGES = [picture(0, (50, 30)), picture(1, (20, 70))]
FIRST, SECOND = ({"type": "image_url", "image_url": {"url": data_url(each)}} for each in IMAGES)
TURNS = {
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    "gemma4_large": ["<|turn>", "<turn|>"],
    "llama4": ["<|header_start|>", "<|header_end|>", "<|eot|>"],
}
TOKENS = 3


def chat(first, second):
    return [
        {"role": "user", "content": [first, {"type": "text", "text": "What?"}]},
        {"role": "assistant", "content": "Noise."},
        {"role": "user", "content": [{"type": "text", "text": "And"}, second]},
    ]


@pytest.fixture(scope="module")
def seers(tmp_path_factory):
    with contextlib.ExitStack() as servers:

        def start(name):
            templates = trl_templates.templates() | {"llama4": processing_llama4.chat_template}
            template = templates[name.removesuffix("_large")]
            seer = Seer(name, tmp_path_factory.mktemp(name), template, TURNS[name])
            messages = chat({"type": "image"}, {"type": "image"})
            options = {"add_generation_prompt": True, "tokenize": False}
            seer.text = seer.tokenizer.apply_chat_template(messages, **options)
            seer.expected, seer.reference = seer.prompt(seer.text, *IMAGES), Reference(seer.folder)
            seer.server = servers.enter_context(serve(seer.folder, http_port=0))
            return seer

        yield cache(start)


@pytest.fixture(params=TURNS)
def seer(seers, request):
    return seers(request.param)


def check(seer, ids, logprobs):
    assert len(ids) == TOKENS
    seer.reference.check(seer.expected, answer(ids, logprobs))


def test_pythons_chat(seer):
    options = {"temperature": 0, "max_new_tokens": TOKENS, "logprobs": True}
    with SchedulerClient(seer.server.address) as client:
        (found,) = client.chat(chat(FIRST, SECOND), **options).completions
    check(seer, found.token_ids, [each.logprob for each in found.logprobs])


def test_gos_chat(seer, go_program):
    cases = [{"target": seer.server.address, "chat": {"messages": chat(FIRST, SECOND)}}]
    command = [go_program("chat/internal/driver"), seer.folder]
    (found,) = json.loads(subprocess.check_output(command, input=json.dumps(cases).encode()))
    check(seer, found["ids"], [each["Logprob"] for each in found["logprobs"]])


def test_sglangs_route_with_text(seer):
    body = {"text": seer.text, "image_data": list(map(data_url, IMAGES)), "return_logprob": True}
    body["sampling_params"] = {"temperature": 0, "max_new_tokens": TOKENS}
    found = post(seer.server, "/generate", body).ok()
    check(seer, found["output_ids"], [x[0] for x in found["meta_info"]["output_token_logprobs"]])


def test_openais_route(seer):
    options = {"temperature": 0, "max_tokens": 1, "logprobs": True}
    with openai_client(f"{seer.server.http_url}/v1") as client:
        model, messages = client.models.list().data[0].id, chat(FIRST, SECOND)
        reply = client.chat.completions.create(
            model=model, messages=messages, extra_body={"regex": LETTERS}, **options
        )
    assert reply.usage.prompt_tokens == len(seer.expected.ids)
    letters = seer.reference.logprobs(seer.expected)[-1, ord("a") : ord("z") + 1]
    best = letters.log_softmax(0).max().item()
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(best, abs=TOLERANCE)


def test_audio_and_video_are_refused_by_name(seers):
    server = seers("gemma4_large").server
    for kind in ("audio", "video"):
        part = {"type": f"{kind}_url", f"{kind}_url": {"url": "data:,"}}
        for path, body in {
            "/v1/chat/completions": {"messages": chat(FIRST, part)},
            "/generate": {"text": "a", f"{kind}_data": "data:,"},
        }.items():
            reply = post(server, path, body)
            assert reply.status == 400
            assert kind in json.dumps(reply.json())
