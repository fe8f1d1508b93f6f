"""Both clients get, over every protocol, the same greedy results."""

import contextlib
import json
import subprocess

import pytest

from sglang_scheduler import SchedulerClient
from tests.support.go_gateway import go_gateway, reply_text
from tests.support.servers import serve
from tests.support.upstream import PROMPT

PROTOCOLS = ["sglang", "sglang-smg", "sglang-0.5.6", "sglang-0.5.3rc2", "vllm"]
NATIVE = ["sglang-api-v1", "vllm-native"]
PROTOCOLS += NATIVE
RC0 = "sglang-0.5.3rc0"  # It has no logprobs.
TOKENS = 6
# What the Go example asks for.
OPTIONS = {"temperature": 0, "top_logprobs": 2, "prompt_logprobs": True}


@pytest.fixture(scope="module")
def addresses():
    with contextlib.ExitStack() as servers:
        names = [*PROTOCOLS, RC0]
        yield {name: servers.enter_context(serve(protocol=name)).address for name in names}


def outcome(samples, prompt, prompt_tokens, completion_tokens):
    """What must be equal, and the logprobs, which must be close.

    A sample is (ids, finish reason, entries), and an entry is (id, logprob, top pairs).
    """
    entries = [*prompt, *(entry for *_, entries in samples for entry in entries)]
    exact = {
        "samples": [(ids, reason) for ids, reason, _ in samples],
        "scored": [(id_, [other for other, _ in top]) for id_, _, top in entries],
        "usage": (prompt_tokens, completion_tokens),
    }
    return exact, [x for _, logprob, top in entries for x in (logprob, *dict(top).values())]


def from_python(address, n, streamed, tokens, logprobs=True):
    options = OPTIONS if logprobs else {"temperature": 0}

    def entries(records):
        return [(r.token_id, r.logprob, list((r.top or {}).items())) for r in records or []]

    with SchedulerClient(address) as client:
        if streamed:
            with client.stream(PROMPT, n=n, max_new_tokens=tokens, **options) as events:
                result = events.result()
        else:
            result = client.generate(PROMPT, n=n, max_new_tokens=tokens, **options)
    samples = [(c.token_ids, c.finish_reason, entries(c.logprobs)) for c in result.completions]
    counts = result.usage.prompt_tokens, result.usage.completion_tokens
    return outcome(samples, entries(result.prompt_logprobs), *counts)


def from_go(program, address, n, streamed, tokens, logprobs=True):
    def entries(records):
        return [(r["token_id"], r["logprob"], r["top"]) for r in records]

    flags = {"target": address, "ids": ",".join(map(str, PROMPT)), "temperature": 0, "n": n}
    flags |= {"max-new-tokens": tokens, "no-stream": not streamed, "json": True}
    flags |= {"no-logprobs": not logprobs}
    result = json.loads(subprocess.check_output([program, *(f"-{k}={flags[k]}" for k in flags)]))
    samples = [
        (c["token_ids"], c["finish_reason"], entries(c["logprobs"])) for c in result["completions"]
    ]
    counts = result["usage"]["prompt_tokens"], result["usage"]["completion_tokens"]
    return outcome(samples, entries(result["prompt_logprobs"]), *counts)


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("n", "tokens"), [(1, TOKENS), (3, TOKENS), (1, 1), (3, 0)])
@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("language", ["go", "python"])
def test_greedy_results_are_the_supersets(
    addresses, go_program, language, protocol, n, tokens, streamed
):
    expected, expected_logprobs = from_python(addresses["sglang"], n, False, tokens)
    assert expected["usage"] == (len(PROMPT), n * tokens)
    assert [len(top) for _, top in expected["scored"]] == [0] + [2] * (len(PROMPT) + n * tokens - 1)

    program = go_program("examples/generate")
    call = addresses[protocol], n, streamed, tokens
    exact, logprobs = from_go(program, *call) if language == "go" else from_python(*call)
    assert exact == expected
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)


@pytest.mark.parametrize("protocol", NATIVE)
def test_seeded_copies_differ_and_are_the_same_in_both_clients(addresses, go_program, protocol):
    with SchedulerClient(addresses[protocol]) as client:
        result = client.generate(PROMPT, n=3, seed=7, max_new_tokens=TOKENS)
    python = [sample.token_ids for sample in result.completions]
    flags = {"target": addresses[protocol], "ids": ",".join(map(str, PROMPT)), "seed": 7}
    flags |= {"max-new-tokens": TOKENS, "json": True}
    command = [go_program("examples/generate"), *(f"-{k}={v}" for k, v in flags.items())]
    go = json.loads(subprocess.check_output(command))
    assert [sample["token_ids"] for sample in go["completions"]] == python
    assert len(set(map(tuple, python))) == 3


@pytest.mark.parametrize("protocol", NATIVE)
def test_go_chats_with_the_tokenizer_that_the_server_names(addresses, go_program, protocol):
    messages = [{"role": "user", "content": "Hello"}]
    with SchedulerClient(addresses["sglang"]) as client:
        (expected,) = client.chat(messages, max_new_tokens=TOKENS, temperature=0).completions
    with go_gateway(go_program, chat=[addresses[protocol]]) as url:
        reply = reply_text(url, messages=messages, max_tokens=TOKENS, temperature=0)
    assert reply == expected.text != ""


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("n", "tokens"), [(1, TOKENS), (3, TOKENS), (1, 1), (3, 0)])
def test_the_first_revision_agrees_on_all_but_logprobs(addresses, go_program, n, tokens, streamed):
    expected = from_python(addresses["sglang"], n, False, tokens, logprobs=False)
    assert expected[0]["usage"] == (len(PROMPT), n * tokens)
    call = addresses[RC0], n, streamed, tokens, False
    assert from_python(*call) == from_go(go_program("examples/generate"), *call) == expected
