"""What would kill or hang an engine is refused, and the lengths that the client gives are true."""

import subprocess

import pytest

from sglang_scheduler import ContextLengthError, SchedulerClient, UnsupportedError
from tests.engines.answers import PROMPT_IDS
from tests.engines.services import HTTP, NATIVE

SGLANG = ("sglang-0.5.9", "sglang-0.5.23")
OVER_GRPC = (*SGLANG, "vllm-0.35.0", *NATIVE)
pytestmark = pytest.mark.services(*OVER_GRPC, HTTP)
VOCAB_SIZE = 49152
BRIEF = {"max_new_tokens": 1, "temperature": 0}


@pytest.fixture
def client(engine):
    with SchedulerClient(engine.address) as client:
        yield client


def test_ids_are_checked_at_the_edge_of_the_vocabulary(client):
    last = VOCAB_SIZE - 1
    reply = client.generate([last], logit_bias={last: 100}, stop_token_ids=[last], **BRIEF)
    assert reply.completions[0].token_ids == [last]
    for name, options in {
        "prompt": {"prompt": [VOCAB_SIZE]},
        "logit_bias": {"logit_bias": {VOCAB_SIZE: 1}},
        "stop_token_ids": {"stop_token_ids": [VOCAB_SIZE], "min_new_tokens": 1},
    }.items():
        with pytest.raises(ValueError, match=f"{name} .* vocabulary has {VOCAB_SIZE} tokens"):
            client.generate(**{"prompt": PROMPT_IDS, **options}, **BRIEF)


@pytest.mark.services(*OVER_GRPC)
def test_the_go_client_checks_ids(engine, go_program):
    command = [go_program("examples/generate"), f"-target={engine.address}", f"-ids={VOCAB_SIZE}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and f"vocabulary has {VOCAB_SIZE} tokens" in done.stderr


def test_the_stated_limit_is_the_longest_prompt_that_is_served(client):
    limit = client.model_info().max_req_input_len
    with pytest.raises(ContextLengthError) as refusal:
        client.generate([5] * (limit + 1), **BRIEF)
    assert (refusal.value.prompt_tokens, refusal.value.limit) == (limit + 1, limit)
    assert client.generate([5] * limit, **BRIEF).usage.prompt_tokens == limit


def test_a_constraint_ends_a_sample_that_ignores_eos(client):
    options = {"regex": "(yes|no)", "ignore_eos": True, "max_new_tokens": 8, "temperature": 0}
    (sample,) = client.generate(PROMPT_IDS, decode=True, **options).completions
    assert sample.finish_reason == "stop" and sample.text in ("yes", "no")


@pytest.mark.services(*SGLANG)
def test_what_sglang_would_ignore_or_hang_on_is_refused(engine, client):
    with pytest.raises(UnsupportedError, match="no adapter 'x'"):
        client.generate(PROMPT_IDS, lora_id="x", **BRIEF)
    with pytest.raises(UnsupportedError, match="generating model"):
        client.embed(PROMPT_IDS, timeout_s=60)
    if engine.protocol == "sglang-smg":
        assert client.loads()[0].disaggregation is None
    else:
        with pytest.raises(UnsupportedError, match="GetLoads"):
            client.loads()
    info = client.model_info()
    assert info.served_model_name and not (info.labels or info.num_labels)
