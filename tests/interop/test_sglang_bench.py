"""SGLang's own benchmark client, which is written in Rust, against our stand-in for its service."""

import json
import os

import pytest

from tests.support import interpreters
from tests.support.installing import UV, run
from tests.support.paths import ROOT
from tests.support.sglang_api import served

REQUIREMENTS = (ROOT / "engines/requirements/sglang-1.0.1.txt").read_text().split()
# Importing the package would need torch, so this loads the client's library alone.
PROGRAM = """
import importlib.util, sys

spec = importlib.util.spec_from_file_location("_bench", sys.argv[1])
bench = importlib.util.module_from_spec(spec)
spec.loader.exec_module(bench)
print(bench.run_config(sys.argv[2]))
"""


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    python = interpreters.exactly(11, folder)
    (pin,) = [line for line in REQUIREMENTS if line.startswith("sglang==")]
    run(
        UV, "pip", "install", "-q", "--no-deps", "--python", python, "--target", folder / "lib", pin
    )
    (library,) = folder.glob("lib/sglang/srt/rust_extensions/_bench*.so")
    return python, "-I", "-c", PROGRAM, library


@pytest.mark.parametrize("is_incremental", [False, True])
def test_the_benchmark_completes_and_counts_our_tokens(command, tmp_path, is_incremental):
    with served(incremental_streaming_output=is_incremental, exact_quirks=True) as server:
        # With a local tokenizer and made-up prompts, the client calls nothing but the server.
        tokenizer, (host, port) = server.deployment.tokenizer_path, server.address.split(":")
        settings = {
            "backend": "sglang",
            "protocol": "grpc",
            "host": host,
            "port": int(port),
            "model": tokenizer,
            "tokenizer": tokenizer,
            "dataset_name": "random-ids",
            "num_prompts": 8,
            "random_input_len": 20,
            "random_output_len": 5,
            "random_range_ratio": 1.0,
            "request_rate": "inf",
            "warmup_requests": 0,
            "ready_check_timeout_sec": 20,
            "disable_tqdm": True,
            "headers": [],
            "output_file": str(tmp_path / "bench.jsonl"),
        }
        output = run(*command, json.dumps(settings), env=os.environ | {"HF_HUB_OFFLINE": "1"})
        calls = [(call.outcome, call.output_tokens) for call in server.admin.journal]
    result = json.loads(output.splitlines()[-1])
    assert (result["completed"], result["total_output_tokens"]) == (8, 40)
    assert calls == [("finished", 5)] * 8
