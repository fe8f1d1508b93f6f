"""`diff` and `check` find an engine and its stand-in alike."""

import contextlib
import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from sglang_scheduler._conformance.known_failures import shipped_lists
from sglang_scheduler.cli import main
from tests.engines.answers import PROMPT
from tests.engines.services import HTTP, SERVICES
from tests.support.checkpoints import edit_json
from tests.support.servers import serve

PROMPTS = [PROMPT, "def fibonacci(n):", "Größe Δ 東京"]


@pytest.fixture(scope="module")
def small_llama(smollm, tmp_path_factory):
    """SmolLM2's tokenizer on random weights, whose steps take no time."""
    folder = tmp_path_factory.mktemp("small") / "model"
    shutil.copytree(smollm, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    edit_json(folder / "config.json", sizes | {"num_attention_heads": 1, "num_key_value_heads": 1})
    torch.manual_seed(0)
    weights = LlamaForCausalLM(LlamaConfig.from_pretrained(folder)).model.state_dict(
        prefix="model."
    )
    save_file(weights, folder / "model.safetensors")
    return str(folder)


@contextlib.contextmanager
def stand_in_for(engine, model):
    context = 1024 if engine.name.startswith("vllm") else 2048
    flags = {"protocol": engine.protocol, "exact_quirks": True, "context_length": context}
    if engine.protocol == "sglang-http":  # It is a second port, beside the same release's gRPC.
        flags |= {"protocol": "sglang-api-v1", "http_port": 0}
    with serve(model, dtype="float32", threads=1, **flags) as server:
        yield SimpleNamespace(address=server.http_url or server.address)


def succeed(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_diff_finds_the_same_tokens_and_logprobs(engine, smollm):
    options = "--json", "--max-new-tokens=8", f"--tokenizer={smollm}"
    prompts = (f"--prompt={prompt}" for prompt in PROMPTS)
    with stand_in_for(engine, smollm) as stand_in:
        report = json.loads(succeed("diff", engine.address, stand_in.address, *options, *prompts))
    assert [prompt["verdict"] for prompt in report["prompts"]] == ["same"] * len(PROMPTS)


def check(server, smollm, *flags):
    options = f"--tokenizer={smollm}", "--tolerance=0.001", "--flush-cache", "--timeout-s=300"
    return succeed("check", f"--target={server.address}", *options, *flags)


def assert_known_failures(server, name, smollm, *flags):
    report = check(server, smollm, f"--known-failures={name}", *flags)
    listed = re.findall(r"(?m)^[\w/-]+", shipped_lists()[name].decode())
    assert set(re.findall(r"(?m)^known +([\w/-]+)", report)) == set(listed)


@pytest.mark.services(*(name for name in SERVICES if name not in ("sglang-0.5.3", HTTP)))
def test_check_fails_exactly_the_known_failures_on_both(engine, service, smollm):
    assert_known_failures(engine, service.name, smollm)
    with stand_in_for(engine, smollm) as stand_in:
        assert_known_failures(stand_in, service.name, smollm)


@pytest.mark.services(HTTP)
def test_over_http_only_the_engine_fails_them(engine, service, smollm):
    assert_known_failures(engine, service.name, smollm, f"--api-key={service.admin_key}")
    with stand_in_for(engine, smollm) as stand_in:
        assert " 0 failed" in check(stand_in, smollm)


@pytest.mark.services("sglang-0.5.3")
def test_so_it_does_on_the_oldest_release(service, start_engine, small_llama, smollm):
    """SmolLM2 is so slow on a CPU that this release would drop some of the calls."""
    engine = start_engine(service, model=small_llama)
    assert_known_failures(engine, engine.name, smollm)
    with stand_in_for(engine, small_llama) as stand_in:
        assert_known_failures(stand_in, engine.name, smollm)
