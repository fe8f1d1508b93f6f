"""A workload on llama.cpp with f16 or Q8_0 weights."""

import json
import subprocess
from pathlib import Path
from typing import Any

from benchmarks import llama_build
from benchmarks.gguf_writer import write_gguf
from benchmarks.workloads import Workload


def model_path(ggml_type: str) -> Path:
    return llama_build.FOLDER / f"model-{ggml_type.lower()}.gguf"


def write_model(model: Any, ggml_type: str) -> Path:
    """Write a transformers Llama as GGUF. It has no tokenizer, since prompts are random ids."""
    path = model_path(ggml_type)
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_gguf(path, model.config.to_dict(), dict(model.named_parameters()), ggml_type)


def tokens_per_s(program: Path, model: Path, workload: Workload, threads: int) -> float:
    """Measure llama.cpp by its own clock, with no server and no sampling."""
    flags = {
        "-m": model,
        "-t": threads,
        "-tb": threads,
        "-c": 4096,
        "-b": 2048,
        "-ub": 512,
        "-fa": "on",
        "-npl": workload.requests,
        "-npp": workload.prompt_tokens,
        # llama.cpp counts steps after the prefill, which itself gives the first token.
        "-ntg": max(workload.new_tokens - 1, 1),
        "--output-format": "jsonl",
    }
    command = [program, *(str(word) for pair in flags.items() for word in pair)]
    # llama.cpp can share only whole prompts, which favours it.
    command += ["-pps", "-kvu"] if workload.shared_tokens else []
    done = subprocess.run(command, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not rows:
        raise SystemExit(f"{program.name} failed:\n{done.stderr[-2000:]}")
    (row,) = rows
    output = workload.requests * workload.new_tokens / row["t"]
    return float(
        {"decode": row["speed_tg"], "prefill": row["speed_pp"]}.get(workload.counts, output)
    )
