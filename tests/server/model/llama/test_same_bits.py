"""On the native path, nothing about how the engine runs may change one bit of an answer."""

import random
from dataclasses import replace
from functools import partial

import grpc
import pytest

from sglang_ref_server.model.ops import native
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from sglang_scheduler.proto.sglang import sglang_scheduler_pb2_grpc as rpc
from tests.support import scenarios, servers
from tests.support.answers import ask, ask_together, request
from tests.support.checkpoints import VOCAB_SIZE, random_prompts
from tests.support.hub import SMOLLM

pytestmark = pytest.mark.thorough

SAMPLING = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.3, "top_p": 0.9, "top_k": 40},
    {"temperature": 0.8, "min_p": 0.05, "frequency_penalty": -0.6, "repetition_penalty": 0.8},
]


def random_requests(chance):
    stem = chance.choices(range(VOCAB_SIZE), k=chance.randint(2, 9)) * 20
    return [
        request(
            stem[: chance.randint(1, 70)]
            + chance.choices(range(VOCAB_SIZE), k=chance.randint(0, 3)),
            chance.randint(1, 50),
            seed=chance.randrange(100),
            n=chance.choice([1, 1, 3]),
            top_logprobs_num=chance.choice([0, 4]),
            logprob_start_len=chance.choice([-1, -1, 0]),
            **chance.choice(SAMPLING),
        )
        for _ in range(10)
    ]


def bits(answers):
    return [replace(answer, cached_tokens=0) for answer in answers]


@pytest.mark.parametrize("instructions", native.instruction_sets())
@pytest.mark.parametrize(
    "name", ["llama-tied-bf16", "llama-one-kv-head", "qwen3-biases-window", "gemma3", "qwen3-moe"]
)
def test_any_batch_chunk_page_thread_count_cache_preemption_or_draft(
    checkpoint, name, instructions
):
    start = partial(servers.serve, checkpoint(name), ops=f"native-{instructions}")
    chance = random.Random(f"{name} {instructions}")
    requests = random_requests(chance)
    with start(threads=1, disable_radix_cache=True) as server:
        alone = [answer for each in requests for answer in ask_together(server, [each])]

    loads = []
    for pool in (144, 144, 4096, 4096):
        with start(
            threads=chance.randint(1, 4),
            chunked_prefill_size=chance.choice([1, 7, 33, -1]),
            page_size=chance.choice([1, 3, 8, 16]),
            max_total_tokens=pool,
            speculative_algorithm="NGRAM" if len(loads) % 2 else None,
        ) as server:
            for _ in ("cold", "warm"):
                assert bits(ask_together(server, requests)) == alone
            loads.append(server.worker.engine.load)
    assert all(load.cached_tokens for load in loads)
    assert loads[0].preemptions and loads[1].preemptions


@pytest.mark.parametrize("name", ["llama-tied-bf16", "qwen3-biases-window"])
def test_shared_prefixes_under_graphs_and_prompt_rows_that_nothing_reads(checkpoint, name):
    chance = random.Random(name)
    stems = [chance.choices(range(VOCAB_SIZE), k=80) for _ in range(3)]
    # The rounds have steps of one shape, so later ones replay graphs with other spans sharing.
    rounds = [
        [
            request(
                [*chance.choice(stems)[: chance.choice([40, 70, 80])], token],
                6,
                top_logprobs_num=2,
                logprob_start_len=chance.choice([-1, -1, 35]),
            )
            for token in range(6)
        ]
        for _ in range(3)
    ]
    # A chunk this short always runs as a graph, which computes every row.
    with servers.serve(
        checkpoint(name), disable_radix_cache=True, chunked_prefill_size=8
    ) as server:
        alone = [[ask_together(server, [one])[0] for one in each] for each in rounds]
    with servers.serve(checkpoint(name)) as server:
        assert [bits(ask_together(server, each)) for each in rounds] == alone
        assert server.worker.engine.load.cached_tokens


@pytest.mark.parametrize(
    "model", ["tiny", pytest.param(SMOLLM, marks=pytest.mark.slow, id="smollm")]
)
def test_output_scored_again_as_a_prompt(model):
    prompts = [[token % 256 for token in each] for each in random_prompts(12, 1, 17, 64, 130)]
    start = partial(servers.serve, model)
    single, batched, rescored = scenarios.decoded_batched_and_rescored(start, prompts)
    assert batched == single
    assert rescored.prompt_logprobs == single.logprobs


@pytest.mark.interop
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.5, "top_p": 0.9, "seed": 3}])
def test_a_real_model_accepts_drafts_and_changes_no_token(sampling):
    repeated = list(range(1000, 1012)) * 4
    with servers.serve(SMOLLM) as server:
        plain = ask(server, repeated, 40, top_logprobs_num=2, **sampling)
        assert not loads_of(server).HasField("speculative")
    with servers.serve(SMOLLM, speculative_algorithm="NGRAM") as server:
        assert ask(server, repeated, 40, top_logprobs_num=2, **sampling) == plain
        speculative = loads_of(server).speculative
    assert speculative.accept_length > 4 and 0.5 < speculative.accept_rate <= 1


def loads_of(server):
    with grpc.insecure_channel(server.address) as channel:
        return rpc.SglangSchedulerStub(channel).GetLoads(pb.GetLoadsRequest()).loads[0]
