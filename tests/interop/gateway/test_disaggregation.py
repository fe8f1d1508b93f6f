"""smg in front of a prefill worker and a decode worker."""

import socket

import openai
import pytest

from tests.support.gateway import chat, computed_tokens, smg, url
from tests.support.servers import serve

NEW_TOKENS = 12


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def pair(protocol):
    with (
        serve(
            protocol=protocol, disaggregation_mode="prefill", disaggregation_bootstrap_port=0
        ) as prefill,
        serve(protocol=protocol, disaggregation_mode="decode") as decode,
        smg(
            "--pd-disaggregation",
            *("--prefill", url(prefill), prefill.bootstrap_port),
            *("--decode", url(decode)),
        ) as gateway,
    ):
        gateway.prefill, gateway.decode = prefill, decode
        yield gateway


@pytest.fixture(scope="module")
def single(protocol):
    with serve(protocol=protocol) as worker, smg("--worker-urls", url(worker)) as gateway:
        yield gateway


def samples(reply, stream):
    """Each choice's tokens, and their logprobs with the alternatives'."""
    tokens, values = {}, {}
    for choice in (c for part in (reply if stream else [reply]) for c in part.choices):
        for each in choice.logprobs.content if choice.logprobs else []:
            tokens.setdefault(choice.index, []).append(each.token)
            values.setdefault(choice.index, []).extend(
                entry.logprob for entry in (each, *each.top_logprobs)
            )
    return tokens, values


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("n", [1, 2])
def test_a_pair_gives_the_tokens_and_logprobs_of_one_worker(pair, single, n, stream):
    text = f"{n} {stream}: a prompt that fills several pages, and part of one more."
    options = {"n": n, "stream": stream, "logprobs": True, "top_logprobs": 2}
    tokens, values = samples(chat(pair, text, **options), stream)
    wanted_tokens, wanted_values = samples(chat(single, text, **options), stream)
    assert [len(tokens[index]) for index in range(n)] == [NEW_TOKENS] * n
    assert tokens == wanted_tokens
    for index in range(n):
        assert values[index] == pytest.approx(wanted_values[index], abs=1e-4)


def test_decode_does_not_compute_the_prompt_again(pair, direct):
    prompt = list(range(200))
    before = computed_tokens(pair.prefill), computed_tokens(pair.decode)
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    (reply,) = pair.call(
        "/generate", {"model": "tiny", "input_ids": prompt, "sampling_params": sampling}
    )
    assert reply["output_ids"] == direct.generate(prompt, **sampling).completions[0].token_ids
    assert computed_tokens(pair.prefill) - before[0] == len(prompt)
    # The prompt's last position, then every new token but the last.
    assert computed_tokens(pair.decode) - before[1] == NEW_TOKENS


@pytest.mark.parametrize("protocol", ["sglang"], indirect=True)  # vLLM relays the true port.
def test_a_wrong_bootstrap_port_is_an_error_that_names_it(pair):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        halves = ["--prefill", url(pair.prefill), port, "--decode", url(pair.decode)]
        with (
            smg("--pd-disaggregation", "--disable-retries", *halves) as gateway,
            pytest.raises(openai.InternalServerError, match=f"prefill worker at 127.0.0.1:{port}"),
        ):
            chat(gateway, "Hello")
