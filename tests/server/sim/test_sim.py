import json
import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from sglang_ref_server import app
from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.engine.events import Fault, Token
from sglang_ref_server.engine.runner import DecodeBatch
from sglang_ref_server.model import sampler as torch_sampler
from sglang_ref_server.model.ops.torch_ops import TorchOps
from sglang_ref_server.sim import sampler, timing
from tests.support.hub import SMOLLM
from tests.support.servers import serve, spawn
from tests.support.upstream import PROMPT, common, completes, connect, pb, request

from .picks import VOCAB, random_pick

SCORED = {"return_logprob": True, "max_new_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def stub():
    with serve("sim") as server, connect(server.address) as stub:
        yield stub


def answer(stub, prompt=PROMPT, **fields):
    (complete,) = completes(stub.Generate(request(prompt, **fields)))
    return complete


def test_its_sampler_agrees_with_the_torch_one():
    chance = random.Random(0)
    picks = [random_pick(chance) for _ in range(3000)]
    logits = np.random.default_rng(0).normal(0, 3, (len(picks), VOCAB)).astype(np.float32)
    ops = TorchOps(torch.device("cpu"), torch.float32)
    expected = torch_sampler.sample(ops, [(torch.tensor(logits), picks)])
    token_ids, details = sampler.choose(logits, sampler.Choices.of(picks, DecodeBatch()))
    chosen = [details.get(row) or Token(token_id) for row, token_id in enumerate(token_ids)]
    for ours, theirs in zip(chosen, expected, strict=True):
        if isinstance(theirs, Fault):
            assert ours == theirs
        else:
            assert (ours.token_id, ours.top_ids) == (theirs.token_id, theirs.top_ids)
            values = ([t.logprob, *t.top_logprobs, *t.requested_logprobs] for t in (ours, theirs))
            assert next(values) == pytest.approx(next(values), abs=1e-4)
    assert 100 < sum(isinstance(token, Fault) for token in expected) < 1000


def test_its_logits_are_a_distribution_that_follows_every_earlier_token(stub):
    sampled = answer(stub, temperature=1, seed=1, top_logprobs_num=VOCAB, **SCORED)
    for row in sampled.output_logprobs.top_logprobs:
        assert sum(map(math.exp, row.values)) == pytest.approx(1, abs=1e-5)
    tokens = [*PROMPT, *sampled.output_ids]
    scored = answer(stub, tokens, return_logprob=True, logprob_start_len=0, max_new_tokens=0)
    scores = [each.value for each in scored.input_logprobs.token_logprobs[len(PROMPT) :]]
    assert scores == sampled.output_logprobs.token_logprobs
    assert (
        answer(stub, [0, *tokens[1:]], **SCORED).output_ids
        != answer(stub, tokens, **SCORED).output_ids
    )
    assert answer(stub, temperature=1, seed=1, **SCORED).output_ids == sampled.output_ids
    assert answer(stub, temperature=1, seed=2, **SCORED).output_ids != sampled.output_ids


def test_what_it_says_is_fixed_printable_and_ends(stub):
    assert bytes(answer(stub, max_new_tokens=12).output_ids) == b'mbxrnuhfp"rj'
    outputs = [answer(stub, [token]) for token in range(50)]
    assert {each.finish_reason for each in outputs} == {"stop"}
    assert all(bytes(each.output_ids[:-1]).decode().isprintable() for each in outputs)
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    schema = json.dumps(schema | {"additionalProperties": False})
    assert "a" in json.loads(bytes(answer(stub, json_schema=schema).output_ids[:-1]))


def test_the_real_cache_preemption_and_transfer_run_under_it(stub):
    prompts = [[*PROMPT * 3, token] for token in range(12)]
    fields = {"n": 2, "temperature": 1, "seed": 3, **SCORED}
    expected = [completes(stub.Generate(request(prompt, **fields))) for prompt in prompts]
    assert expected[1][0].cached_tokens == 32
    prefill = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
    with (
        serve("sim", chunked_prefill_size=7, **prefill) as first,
        serve("sim", disaggregation_mode="decode", max_total_tokens=100, page_size=3) as second,
        connect(first.address) as to_first,
        connect(second.address) as to_second,
    ):
        place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": first.bootstrap_port}
        for room, (prompt, alone) in enumerate(zip(prompts, expected, strict=True)):
            where = place | {"bootstrap_room": room}
            message = request(prompt, disaggregated_params=where, **fields)
            calls = to_first.Generate(message), to_second.Generate(message)
            assert completes(calls[1]) == alone
        assert second.worker.engine.load.preemptions


def test_vectors_and_input_embeds(stub):
    states = answer(stub, max_new_tokens=2, return_hidden_states=True).all_hidden_states
    assert [len(state.values) for state in states] == [32] * (len(PROMPT) + 1)
    outputs = [answer(stub, [1], input_embeds=[x] * 32, **SCORED).output_ids for x in (1, 2, 1)]
    assert outputs[0] == outputs[2] != outputs[1]
    assert not stub.StartProfile(common.StartProfileRequest()).success
    with serve("sim", is_embedding=True) as server, connect(server.address) as pooler:
        reply = pooler.Embed(pb.EmbedRequest(request_id="e", tokenized={"input_ids": PROMPT}))
    last = np.array(states[len(PROMPT) - 1].values)
    assert reply.embedding == pytest.approx(last / np.linalg.norm(last), abs=1e-6)


def test_latency_follows_the_work(monkeypatch):
    slept = []
    clock = type("Clock", (), {"sleep": slept.append, "perf_counter": lambda: sum(slept)})
    monkeypatch.setattr(timing, "time", clock)
    with serve("sim", sim_prefill_ms=2, sim_decode_ms=5) as server, connect(server.address) as stub:
        for _ in range(2):
            answer(stub, [1] * 20, max_new_tokens=2, ignore_eos=True)
    assert slept == pytest.approx([0.04, 0.005, 0.008, 0.005])


@pytest.mark.interop
@pytest.mark.parametrize(("name", "size"), [(SMOLLM, 49152), ("openai-community/gpt2", 50257)])
def test_it_takes_any_tokenizer(name, size):
    with serve("sim", tokenizer_path=name) as server, connect(server.address) as stub:
        info = stub.GetModelInfo(pb.GetModelInfoRequest())
        assert (info.vocab_size, info.tokenizer_path) == (size, name)
        assert answer(stub, temperature=1, seed=0).output_ids[-1] == info.eos_token_ids[0]


def test_workers_are_independent_and_need_no_torch():
    code = "import sys; sys.modules['torch'] = None; from sglang_ref_server.cli import main; main()"
    flags = ("--model-path", "sim", "--workers", 3, "--stop-on-stdin-close")
    with spawn(*flags, command=[sys.executable, "-c", code], stdin=subprocess.PIPE) as process:
        others = [process.stdout.readline().split()[1].removeprefix("grpc://") for _ in range(2)]
        cached = []
        for address in (process.address, *others, process.address):
            with connect(address) as stub:
                cached.append(answer(stub, PROMPT * 2).cached_tokens)
        assert cached == [0, 0, 0, 16]
        process.stdin.close()
        assert process.wait() == 0


def test_workers_take_consecutive_ports():
    config = ServerConfig(model_path="sim", port=65533, metrics_port=0)
    third = app._for_worker(config, 2)
    assert (third.port, third.metrics_port, third.disaggregation_bootstrap_port) == (65535, 0, 9000)
    with pytest.raises(StartupError, match="above 65535"):
        app._for_worker(config, 3)
