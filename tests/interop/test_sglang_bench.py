"""SGLang's own clients against our server: its benchmark, in Rust, and its frontend language."""

import json
import os

import pytest

from sglang_ref_server.testing import Rule
from sglang_scheduler import SchedulerClient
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
LANGUAGE = """
import json, sys

sys.path.insert(0, sys.argv[1])
import sglang as sgl

@sgl.function
def program(s):
    s += "Grass is " + sgl.gen("colour", choices=["green", "purple"])
    s += ". Count: " + sgl.gen("count", regex="[0-9]{3}", temperature=0)
    s += ". Say: " + sgl.gen("said", stop="!")

backend = sgl.RuntimeEndpoint(sys.argv[2])
state = program.run(backend=backend)
print(json.dumps({
    "text": state.text(),
    "scores": state.get_meta_info("colour")["normalized_prompt_logprobs"],
    "pieces": list(program.run(backend=backend, stream=True).text_iter()),
}))
"""


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    """An interpreter, and a folder with SGLang and the little that its frontend imports."""
    folder = tmp_path_factory.mktemp("sglang")
    python, lib = interpreters.exactly(11, folder), folder / "lib"
    install = (UV, "pip", "install", "-q", "--python", python, "--target", lib)
    (pin,) = [line for line in REQUIREMENTS if line.startswith("sglang==")]
    run(*install, "--no-deps", pin)
    run(*install, "numpy", "pybase64", "pydantic", "requests", "tqdm")
    return python, lib


@pytest.mark.parametrize("protocol", ["grpc", "http"])
@pytest.mark.parametrize("is_incremental", [False, True])
def test_the_benchmark_completes_and_counts_our_tokens(sglang, tmp_path, is_incremental, protocol):
    python, lib = sglang
    (library,) = lib.glob("sglang/srt/rust_extensions/_bench*.so")
    command = python, "-I", "-c", PROGRAM, library
    flags = {"incremental_streaming_output": is_incremental, "exact_quirks": True}
    with served(http_port=0, **flags) as server:
        address = server.address if protocol == "grpc" else server.http_url.partition("//")[2]
        # With a local tokenizer and made-up prompts, the client calls nothing but the server.
        tokenizer, (host, port) = server.deployment.tokenizer_path, address.split(":")
        settings = {
            "backend": "sglang",
            "protocol": protocol,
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


def test_the_frontend_language_chooses_constrains_stops_and_streams(sglang, tmp_path):
    python, lib = sglang
    with served(http_port=0) as server, SchedulerClient(server.address) as client:
        server.admin.script(Rule(prompt_contains="Say: ", text="hello! Bye"))
        home = os.environ | {"HOME": str(tmp_path)}  # The import makes folders for caches.
        output = run(python, "-I", "-c", LANGUAGE, lib, server.http_url, env=home)
        result, means = json.loads(output.splitlines()[-1]), {}
        for colour in ("green", "purple"):
            # The frontend scores the prompt's last token too, in case a choice merges with it.
            score = client.score(list(b"Grass is"), list(f" {colour}".encode()))
            means[colour] = score.logprob / len(score.tokens)
        start = f"Grass is {max(means, key=means.get)}. Count: "
        count = client.generate(list(start.encode()), regex="[0-9]{3}", temperature=0)
    digits = bytes(count.completions[0].token_ids[:3]).decode()
    assert result["scores"] == pytest.approx(list(means.values()))
    assert result["text"] == "".join(result["pieces"]) == f"{start}{digits}. Say: hello"
    assert len(result["pieces"]) > 5
