"""The OpenAI client gets through smg what our client gets from a worker."""

import contextlib
import functools
import json

import jsonschema
import openai
import pytest

from tests.support.gateway import LETTERS, chat, direct_chat, smg, url, user
from tests.support.servers import serve

PROMPT = "Name a colour."
only_vllm = pytest.mark.parametrize("gateway", ["vllm"], indirect=True)


@pytest.fixture(scope="module")
def gateways():
    """Starts each protocol's worker and gateway once, in whatever order the tests run."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(protocol):
            worker = stack.enter_context(serve(protocol=protocol))
            return stack.enter_context(smg("--worker-urls", url(worker)))

        yield start


@pytest.fixture(params=["sglang", "sglang-smg", "vllm"])
def gateway(request, gateways):
    return gateways(request.param)


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens


def flat(logprobs):
    return [value for each in logprobs for value in (each.logprob, *tops(each))]


def tops(logprob):
    if hasattr(logprob, "top"):
        return logprob.top.values()
    return [each.logprob for each in logprob.top_logprobs]


@pytest.mark.parametrize("n", [1, 3])
def test_chat(gateway, direct, n):
    wanted = direct_chat(direct, PROMPT, n=n)
    reply = chat(gateway, PROMPT, n=n)
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (c.index, c.text, "length") for c in wanted.completions
    ]
    assert counts(reply.usage) == counts(wanted.usage)


@pytest.mark.parametrize("n", [1, 3])
def test_streamed_chat(gateway, direct, n):
    wanted = direct_chat(direct, PROMPT, n=n)
    chunks = list(chat(gateway, PROMPT, n=n, stream=True, stream_options={"include_usage": True}))
    texts, reasons = [""] * n, [None] * n
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.delta.content or ""
        reasons[choice.index] = choice.finish_reason or reasons[choice.index]
    assert texts == [completion.text for completion in wanted.completions]
    assert reasons == ["length"] * n
    assert counts(chunks[-1].usage) == counts(wanted.usage)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.filterwarnings("ignore:deprecated")  # The client marks this endpoint so.
def test_completions(gateway, direct, stream):
    wanted = direct.generate(PROMPT, temperature=0, max_new_tokens=12, regex=LETTERS)
    reply = gateway.openai.completions.create(
        model="tiny",
        prompt=PROMPT,
        temperature=0,
        max_tokens=12,
        stream=stream,
        extra_body={"regex": LETTERS},
    )
    choices = [choice for part in (reply if stream else [reply]) for choice in part.choices]
    assert "".join(choice.text for choice in choices) == wanted.completions[0].text
    assert choices[-1].finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs(gateway, direct, stream):
    # Unconstrained, since vLLM reads logprobs before a constraint and SGLang after it.
    (wanted,) = direct_chat(direct, "Hi", regex=None, max_new_tokens=3, top_logprobs=2).completions
    assert wanted.text.isascii()
    options = {"max_tokens": 3, "logprobs": True, "top_logprobs": 2, "stream": stream}
    reply = chat(gateway, "Hi", regex=None, **options)
    choices = [choice for part in (reply if stream else [reply]) for choice in part.choices]
    logprobs = [each for choice in choices if choice.logprobs for each in choice.logprobs.content]
    assert flat(logprobs) == pytest.approx(flat(wanted.logprobs), abs=1e-4)


def test_json_schema(gateway, direct):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Tokyo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    }
    wanted = direct.chat(user(PROMPT), temperature=0, max_new_tokens=200, json_schema=schema)
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
    (choice,) = chat(gateway, PROMPT, regex=None, max_tokens=200, response_format=form).choices
    assert (choice.message.content, choice.finish_reason) == (wanted.completions[0].text, "stop")
    jsonschema.validate(json.loads(choice.message.content), schema)


def test_a_refusal_is_a_400_and_the_worker_stays_in_service(gateway):
    with pytest.raises(openai.BadRequestError, match="regex"):
        chat(gateway, PROMPT, regex="(")
    assert chat(gateway, PROMPT).choices[0].finish_reason == "length"


@only_vllm
def test_a_seed_reaches_a_vllm_worker(gateway, direct):
    def sample(seed):
        return chat(gateway, PROMPT, temperature=1, seed=seed).choices[0].message.content

    (wanted,) = direct_chat(direct, PROMPT, temperature=1, seed=7).completions
    assert sample(7) == sample(7) == wanted.text != sample(8)


@only_vllm
def test_a_stop_string_stops_a_vllm_worker(gateway, direct):
    text = direct_chat(direct, PROMPT).completions[0].text
    stop = text[5:8]
    reply = chat(gateway, PROMPT, stop=[stop], max_tokens=100)
    assert reply.choices[0].message.content == text.partition(stop)[0]
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens == text.index(stop) + len(stop)
