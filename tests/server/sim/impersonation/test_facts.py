"""What an impersonation reports, and what it says."""

import json
import math
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.cli import main
from sglang_ref_server.config import PROTOCOLS, ServerConfig, StartupError
from sglang_ref_server.dry_run import report
from sglang_ref_server.experts import table
from sglang_scheduler import SchedulerClient
from tests.support import http
from tests.support.hub import MINILM, RERANKER, SMOLLM
from tests.support.servers import serve, spawn
from tests.support.upstream import completes, connect, pb, request

from .models import LARGE, TOKEN_BYTES, VOCAB, ask, impersonate, write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("large"))


@pytest.fixture(scope="module")
def server(folder):
    with impersonate(folder, sim_memory_gb=100, http_port=0) as server:
        yield server


def build(folder, **flags):
    config = ServerConfig(model_path="sim", sim_model=str(folder), **flags)
    return Assembler(config).build(config)[1]


def test_it_reports_the_models_facts(server, folder):
    with connect(server.address) as stub:
        info = stub.GetModelInfo(pb.GetModelInfoRequest())
        (load,) = stub.GetLoads(pb.GetLoadsRequest()).loads
    assert {info.model_path, info.served_model_name, info.tokenizer_path} == {str(folder)}
    assert (info.vocab_size, info.max_context_length) == (VOCAB, 131_072)
    assert (info.model_type, info.architectures) == ("qwen2", LARGE["architectures"])
    assert (info.eos_token_ids, info.supports_vision) == ([258, 256], False)
    assert json.loads(info.default_sampling_params_json) == {"temperature": 0.7}
    assert (load.max_total_num_tokens, load.memory.kv_cache_gb) == (100 * 2**30 / TOKEN_BYTES, 100)
    (listed,) = http.get(server, "/v1/models").ok()["data"]
    assert (listed["id"], listed["max_model_len"]) == (str(folder), 131_072)
    settings = http.get(server, "/server_info").ok()
    assert (settings["model_path"], settings["dtype"]) == (str(folder), "bfloat16")


@pytest.mark.thorough
@pytest.mark.parametrize("protocol", [name for name in PROTOCOLS if "0.5.3" not in name])
def test_each_protocol_names_the_model(folder, protocol):
    with impersonate(folder, protocol=protocol) as server:
        info = server.client.model_info()
        assert info.model_path == str(folder)
        assert info.vocab_size in (VOCAB, None) and info.max_context_length in (131_072, None)
        assert len(ask(server)[0]) == 8


@pytest.mark.thorough
def test_it_says_words_and_ends(server):
    results = [server.client.chat([{"role": "user", "content": str(n)}], seed=n) for n in range(8)]
    assert "stop" in {result.completions[0].finish_reason for result in results}
    words = "".join(result.completions[0].text for result in results).split()
    assert sum(bool(re.fullmatch("[a-z]{2}", word)) for word in words) > 0.7 * len(words) > 50


def test_scoring_agrees_with_sampling_and_the_probabilities_add_up(server):
    fields = {"return_logprob": True, "ignore_eos": True, "temperature": 1}
    with connect(server.address) as stub:
        asked = request([1, 2], max_new_tokens=20, seed=1, top_logprobs_num=200, **fields)
        (sampled,) = completes(stub.Generate(asked))
        tokens = [1, 2, *sampled.output_ids, VOCAB - 1]
        asked = request(tokens, max_new_tokens=0, logprob_start_len=0, **fields)
        (scored,) = completes(stub.Generate(asked))
    *scores, rare = [each.value for each in scored.input_logprobs.token_logprobs[2:]]
    assert scores == sampled.output_logprobs.token_logprobs and -40 < rare < -15
    for row in sampled.output_logprobs.top_logprobs:
        others = (VOCAB - 200) * math.exp(row.values[-1])
        assert sum(map(math.exp, row.values)) + others == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.thorough
def test_options_and_constraints_reach_any_token(server, temperature):
    options = {"temperature": temperature, "seed": 1, "max_new_tokens": 400}
    assert ask(server, logit_bias={150_000: 100}, temperature=temperature)[0] == [150_000] * 8
    assert re.fullmatch(
        "[а-я]{3}", server.client.generate("a", regex="[а-я]{3}", **options).completions[0].text
    )
    kinds = {"a": {"type": "string"}, "b": {"type": "integer"}}
    schema = {"properties": kinds, "required": [*kinds], "additionalProperties": False}
    text = (
        server.client.generate("a", json_schema=schema | {"type": "object"}, **options)
        .completions[0]
        .text
    )
    assert json.loads(text).keys() == kinds.keys()


def test_a_sample_does_not_depend_on_its_batch(server):
    options = {"top_p": 0.9, "seed": 4, "max_new_tokens": 12, "logprobs": True}
    together = server.client.generate_many([[token] for token in range(6)], **options)
    for token, result in enumerate(together):
        assert result.completions == server.client.generate([token], **options).completions


def test_the_pool_follows_the_flags(folder):
    assert build(folder).capacity.tokens == 64 * 2**30 // TOKEN_BYTES // 16 * 16
    assert build(folder, sim_memory_gb=10, dtype="float32").capacity.tokens == 16_384
    assert build(folder, max_total_tokens=10**9).capacity.tokens == 10**9
    assert build(folder, sim_memory_gb=2**20).capacity.tokens == 2**31 - 16
    with pytest.raises(StartupError, match="is 32769, but --sim-memory-gb holds 32768"):
        build(folder, sim_memory_gb=10, max_total_tokens=32_769)
    with pytest.raises(StartupError, match="--sim-memory-gb gives 3 tokens, less than one page"):
        build(folder, sim_memory_gb=0.001)


@pytest.mark.thorough
def test_a_huge_pool_serves_with_the_models_experts(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_FIRST_BYTES", 0)  # So the table grows with each page.
    write(tmp_path, n_routed_experts=256, num_experts_per_tok=8, first_k_dense_replace=3)
    with impersonate(tmp_path, sim_memory_gb=2**20, enable_return_routed_experts=True) as server:
        routing = server.deployment.capabilities.routing
        assert routing == (80, 8, 256, tuple(range(3, 80)))
        options = {"routed_experts": True, "temperature": 0, "max_new_tokens": 40}
        first, cached = (server.client.generate([*range(40)], **options) for _ in range(2))
        assert first.completions == cached.completions and cached.usage.cached_tokens == 32
        assert first.completions[0].routed_experts


@pytest.mark.thorough
def test_a_hybrid_keeps_states(tmp_path):
    mamba = {"mamba_d_state": 16, "mamba_expand": 2, "mamba_d_conv": 4}
    write(tmp_path, attn_layer_period=8, attn_layer_offset=4, **mamba)
    with impersonate(tmp_path, sim_memory_gb=10) as server:
        capacity = server.deployment.capacity
        assert capacity.state_slots == 5 * 2**30 // (70 * 16_384 * (3 * 2 + 16 * 4))
        assert capacity.pool_bytes == pytest.approx(10 * 2**30, abs=16 * TOKEN_BYTES / 8)
        assert ask(server)[0] == ask(server)[0]
    with pytest.raises(StartupError, match=r"too little: the recurrent states take 76\.6 MiB"):
        build(tmp_path, sim_memory_gb=0.01)


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"type": "linear", "factor": 2.5}, 327_680),
        ({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}, 131_072),
        (None, 131_072),
    ],
)
def test_the_context_follows_the_scaling(tmp_path, rope, length):
    assert build(write(tmp_path, rope_scaling=rope)).context_length == length


def test_a_dry_run_reports_the_sizes(folder):
    lines = list(report(ServerConfig(model_path="sim", sim_model=str(folder), sim_memory_gb=10)))
    assert "KV per token:       320.0 KiB" in lines
    assert lines[-2:] == [
        "KV pool:            up to 32768 tokens, 10.0 GiB",
        f"\n{folder} will be served.",
    ]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"num_hidden_layers": None}, "must state a positive num_hidden_layers"),
        ({"num_hidden_layers": 4097}, "num_hidden_layers must be a whole number from 0 to 4096"),
        ({"hidden_size": "8192"}, "hidden_size must be a whole number .*, got '8192'"),
        ({"vocab_size": 2**31}, "vocab_size must be a whole number"),
        ({"text_config": [1]}, "text_config must be an object"),
        ({"layer_types": "full"}, "layer_types must be a list"),
        ({"layer_types": ["mlp"]}, "no layer that attends or keeps a state"),
        ({"rope_scaling": {"factor": math.nan}}, "factor must be a positive number"),
        ({"is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_a_bad_configuration_is_refused_by_its_key(tmp_path, changes, problem):
    with pytest.raises(StartupError, match=problem):
        build(write(tmp_path, **changes))


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--model-path tiny --sim-model tiny", "'--sim-model': needs --model-path sim"),
        ("--model-path sim --sim-memory-gb 1", "'--sim-memory-gb': needs --sim-model"),
        ("--model-path sim --sim-model=", "'--sim-model': must not be empty"),
        ("--model-path sim --sim-model tiny --sim-memory-gb nan", "must be a number"),
    ],
)
def test_flags_that_do_not_go_together(flags, problem):
    assert problem in CliRunner().invoke(main, flags.split()).output


@pytest.mark.thorough
def test_an_embedding_has_the_models_width(folder):
    with impersonate(folder, is_embedding=True) as server:
        vector = server.client.embed("Hello")
    assert len(vector) == 8192 and math.hypot(*vector) == pytest.approx(1)


@pytest.mark.thorough
def test_it_needs_neither_torch_nor_transformers(tmp_path):
    write(tmp_path, model_type="qwen2_vl", vision_config={"depth": 1}, image_token_id=1000)
    block = "import sys; sys.modules.update(torch=None, transformers=None, safetensors=None)"
    command = [sys.executable, "-c", f"{block}; from sglang_ref_server.cli import main; main()"]
    flags = ("--model-path", "sim", "--sim-model", tmp_path, "--stop-on-stdin-close")
    with (
        spawn(*flags, command=command, stdin=subprocess.PIPE) as process,
        SchedulerClient(process.address) as client,
    ):
        assert client.model_info().supports_vision
        assert client.generate("Hello", min_new_tokens=3).completions[0].text


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM, MINILM, RERANKER, "openai-community/gpt2"])
def test_it_reports_what_a_real_server_of_the_model_does(name):
    with (
        serve(name) as real,
        SchedulerClient(real.address) as client,
        impersonate(name) as sim,
    ):
        assert sim.client.model_info() == client.model_info()
        if name == MINILM:
            assert len(sim.client.embed("a")) == len(client.embed("a"))
        if name == RERANKER:
            assert len(sim.client.rerank("a", ["b", "c"])) == 2
