"""Workloads A to D through gRPC, each round beside a peer on the same threads."""

import argparse
import itertools
import os
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks import ceiling, driver, llama_build, llama_peer, transformers_peer
from benchmarks.servers import SMOLLM, server
from benchmarks.workloads import WORKLOADS, Workload
from sglang_ref_server.model.ops import native

Engine = Callable[[Workload], float]  # An engine returns its tokens per second.

# Each row gives the least ratio to its peer on workloads A, B, C and D.
TARGETS = {
    "native-avx512": (1.3, 1.9, 1.8, 1.9),
    "native-avx2": (1.25, 1.65, 1.3, 1.45),
    "torch": (2, 2.5, 1.3, 8),
}
# Both engines load the same Q8_0 file for this one.
Q8_TARGETS = {"A": 1.1}
_LLAMA_BUILDS = {"native-avx512": "native", "native-avx2": "avx2"}


def main() -> None:
    runnable = ["torch", *(f"native-{name}" for name in native.instruction_sets())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 2))
    parser.add_argument("--workloads", default="".join(WORKLOADS))
    parser.add_argument("--ops", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--weights", nargs="+", choices=("F16", "Q8_0"), default=("F16", "Q8_0"))
    flags = parser.parse_args()

    torch.set_num_threads(flags.threads)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    cases = [
        (ops, weights, chosen, _peer(ops, model, weights, flags.threads))
        for ops, weights in itertools.product(flags.ops, flags.weights)
        if ops in runnable and (chosen := _targets(ops, weights, flags.workloads))
    ]
    print("| Ops | Workload | Tokens/s | Peer | Tokens/s | Ratio | Range | Target | Of ceiling |")
    print("|---|---|--:|---|--:|--:|--:|--:|--:|")
    for ops, weights, targets, (peer_name, peer) in cases:
        path = SMOLLM if weights == "F16" else str(llama_peer.model_path(weights))
        options = ("--device", "cpu", "--ops", ops, "--threads", flags.threads)
        with server(path, "--tokenizer-path", SMOLLM, *options) as running:
            ours = partial(_ours, running.address, model.config.vocab_size)
            best = partial(ceiling.tokens_per_s, ops, flags.threads, model, weights)
            ours(WORKLOADS["B"])  # This touches the memory that the rounds use.
            for letter, target in targets.items():
                workload = WORKLOADS[letter]
                rounds = [
                    (ours(workload), peer(workload), best(workload)) for _ in range(flags.rounds)
                ]
                own, theirs, _ = map(statistics.median, zip(*rounds, strict=True))
                ratios = [own / theirs for own, theirs, _ in rounds]
                share = statistics.median(own / most for own, _, most in rounds)
                print(
                    f"| {ops} | {letter} | {own:.0f} | {peer_name} | {theirs:.1f} "
                    f"| {statistics.median(ratios):.2f} | {min(ratios):.2f}-{max(ratios):.2f} "
                    f"| {target} | {share:.0%} |",
                    flush=True,
                )


def _targets(ops: str, weights: str, letters: str) -> dict[str, float]:
    targets = dict(zip(WORKLOADS, TARGETS[ops], strict=True))
    if weights == "Q8_0":
        targets = Q8_TARGETS if ops in _LLAMA_BUILDS else {}
    return {letter: target for letter, target in targets.items() if letter in letters}


def _ours(address: str, vocab_size: int, workload: Workload) -> float:
    return workload.tokens_per_s(driver.time_workload(address, workload, vocab_size))


def _peer(ops: str, model: Any, weights: str, threads: int) -> tuple[str, Engine]:
    if ops in _LLAMA_BUILDS:
        program = llama_build.program(_LLAMA_BUILDS[ops])
        file = llama_peer.write_model(model, weights)
        run = partial(llama_peer.tokens_per_s, program, file, threads=threads)
        return f"llama.cpp {weights}", run
    return "transformers", lambda each: each.tokens_per_s(
        transformers_peer.time_workload(model, each)
    )


if __name__ == "__main__":
    main()
