"""Chats with images, in Qwen's own templates, through each client and through smg."""

import contextlib
import json
import subprocess
from functools import cache
from types import SimpleNamespace

import pytest
from transformers import PreTrainedTokenizerFast

from sglang_scheduler import SchedulerClient
from tests.support import trl_templates, zoo_qwen
from tests.support.gateway import LETTERS, openai_client, smg, url
from tests.support.oracle import TOLERANCE
from tests.support.pictures import picture
from tests.support.servers import serve
from tests.support.zoo_checks import Reference

# Each model_type has the name of its template, and its real patch size.
MODELS = {
    "qwen2_5_vl": ("qwen2_5_vl", 14),
    "qwen3_vl": ("qwen3_vl", 16),
    "qwen3_5": ("qwen3_5_nothink", 16),
}
TOKENS = 3


def chat_with(images):
    """Each image leads its message, since smg would move it there."""
    first, second = (
        {"type": "image_url", "image_url": {"url": zoo_qwen.data_url(each)}} for each in images
    )
    return [
        {"role": "user", "content": [first, {"type": "text", "text": "What?"}]},
        {"role": "assistant", "content": "Noise."},
        {"role": "user", "content": [second, {"type": "text", "text": "And?"}]},
    ]


@pytest.fixture(scope="module")
def seers(tmp_path_factory):
    with contextlib.ExitStack() as servers:

        def start(kind):
            name, patch = MODELS[kind]
            folder = zoo_qwen.write(kind, tmp_path_factory.mktemp(kind), patch)
            (folder / "chat_template.jinja").write_text(trl_templates.templates()[name], "utf-8")
            # These need no scaling, which smg does with other rounding.
            images = [picture(0, (4 * patch, 10 * patch)), picture(1, (8 * patch, 6 * patch))]
            messages, words = chat_with(images), PreTrainedTokenizerFast.from_pretrained(folder)
            ids = words.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            settings = zoo_qwen.PROCESSOR | {"patch_size": patch}
            return SimpleNamespace(
                folder=folder,
                messages=messages,
                prompt=zoo_qwen.expanded(ids, images, settings=settings),
                reference=Reference(folder),
                server=servers.enter_context(serve(folder, http_port=0)),
            )

        yield cache(start)


@pytest.fixture(params=MODELS)
def seer(seers, request):
    return seers(request.param)


def check(seer, ids, logprobs):
    assert len(ids) == TOKENS
    seer.reference.check(seer.prompt, zoo_qwen.answer(ids, logprobs))


def check_openai(seer, client):
    # smg drops a token that ends inside a character, so the choice is among letters.
    options = {"temperature": 0, "max_tokens": 1, "logprobs": True}
    options["extra_body"] = {"regex": LETTERS, "chat_template_kwargs": {"enable_thinking": False}}
    model = client.models.list().data[0].id
    reply = client.chat.completions.create(model=model, messages=seer.messages, **options)
    assert reply.usage.prompt_tokens == len(seer.prompt.ids)
    best = (
        seer.reference.logprobs(seer.prompt)[-1, ord("a") : ord("z") + 1]
        .log_softmax(0)
        .max()
        .item()
    )
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(best, abs=TOLERANCE)


def test_pythons_chat(seer):
    options = {"temperature": 0, "max_new_tokens": TOKENS, "logprobs": True}
    with SchedulerClient(seer.server.address) as client:
        (found,) = client.chat(seer.messages, **options).completions
    check(seer, found.token_ids, [each.logprob for each in found.logprobs])


def test_gos_chat(seer, go_program):
    cases = [{"target": seer.server.address, "chat": {"messages": seer.messages}}]
    command = [go_program("chat/internal/driver"), seer.folder]
    (found,) = json.loads(subprocess.check_output(command, input=json.dumps(cases).encode()))
    check(seer, found["ids"], [each["Logprob"] for each in found["logprobs"]])


def test_openais_route(seer):
    with openai_client(f"{seer.server.http_url}/v1") as client:
        check_openai(seer, client)


# For Qwen2.5-VL, smg 1.13 looks for the token <image>, which that model does not have.
@pytest.mark.parametrize("seer", ["qwen3_vl", "qwen3_5"], indirect=True)
def test_smg_preprocesses_the_images_itself(seer):
    with smg("--worker-urls", url(seer.server)) as gateway:
        check_openai(seer, gateway.openai)
