"""Workloads A and B on models that run on transformers, each round beside its `generate`."""

import argparse
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

from benchmarks import driver, transformers_peer
from benchmarks.servers import server
from benchmarks.workloads import WORKLOADS

TARGETS = {"A": 2, "B": 1.3}
DISTILGPT2 = "distilbert/distilgpt2"
MODELS = ("distilgpt2", "qwen3.5")

# These are the layers of Qwen3.5-0.8B. Half as many, and a smaller vocabulary, leave 301M weights.
QWEN = {
    "vocab_size": 50_257,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
    "eos_token_id": 50_256,
}


def write_qwen(folder: Path) -> str:
    """Write random weights in bfloat16, the type of Qwen's own files, with GPT-2's tokenizer."""
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(**QWEN)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer = Path(hf_hub_download(DISTILGPT2, "tokenizer.json"))
    (folder / tokenizer.name).write_bytes(tokenizer.read_bytes())
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 2))
    parser.add_argument("--workloads", default="".join(TARGETS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    flags = parser.parse_args()

    torch.set_num_threads(flags.threads)
    print("| Model | Workload | Tokens/s | `generate` | Ratio | Range | Target |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in flags.models:
        with tempfile.TemporaryDirectory() as folder:
            _compare(name, DISTILGPT2 if name == "distilgpt2" else write_qwen(Path(folder)), flags)


def _compare(name: str, path: str, flags: Any) -> None:
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    with server(path, "--device", "cpu", "--threads", flags.threads) as running:
        for letter in filter(flags.workloads.__contains__, TARGETS):
            workload, rounds = WORKLOADS[letter], []
            for _ in range(flags.rounds):
                ours = driver.time_workload(running.address, workload, model.config.vocab_size)
                theirs = transformers_peer.time_workload(model, workload)
                rounds.append((workload.tokens_per_s(ours), workload.tokens_per_s(theirs)))
            own, peer = map(statistics.median, zip(*rounds, strict=True))
            ratios = [own / peer for own, peer in rounds]
            print(
                f"| {name} | {letter} | {own:.0f} | {peer:.1f} | {statistics.median(ratios):.2f} "
                f"| {min(ratios):.2f}-{max(ratios):.2f} | {TARGETS[letter]} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
