"""`diff` and `check` find an engine and its stand-in alike."""

import json
import re

import pytest
from click.testing import CliRunner

from sglang_scheduler._conformance.known_failures import shipped_lists
from sglang_scheduler.cli import main
from tests.engines.answers import PROMPT
from tests.support.servers import serve

PROMPTS = [PROMPT, "def fibonacci(n):", "Größe Δ 東京"]


@pytest.fixture
def stand_in(engine, smollm):
    context = 1024 if engine.name.startswith("vllm") else 2048
    flags = {"protocol": engine.protocol, "exact_quirks": True, "context_length": context}
    with serve(smollm, dtype="float32", **flags) as server:
        yield server


def succeed(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_diff_finds_the_same_tokens_and_logprobs(engine, stand_in, smollm):
    options = "--json", "--max-new-tokens=8", f"--tokenizer={smollm}"
    prompts = (f"--prompt={prompt}" for prompt in PROMPTS)
    report = json.loads(succeed("diff", engine.address, stand_in.address, *options, *prompts))
    assert [prompt["verdict"] for prompt in report["prompts"]] == ["same"] * len(PROMPTS)


@pytest.mark.parametrize("server", ["engine", "stand_in"])
def test_check_fails_exactly_the_known_failures(engine, smollm, server, request):
    options = f"--tokenizer={smollm}", "--tolerance=0.001", "--flush-cache", "--timeout-s=300"
    target = f"--target={request.getfixturevalue(server).address}"
    report = succeed("check", target, *options, f"--known-failures={engine.name}")
    listed = re.findall(r"(?m)^[\w/-]+", shipped_lists()[engine.name].decode())
    assert set(re.findall(r"(?m)^known +([\w/-]+)", report)) == set(listed)
