"""Workloads A to D through gRPC, each round beside a peer on the same threads."""

import argparse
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
    "native-avx512": (1.1, 1.9, 1.6, 1.7),
    "native-avx2": (1.0, 1.3, 1.2, 1.2),
    "torch": (2, 2.5, 1.3, 8),
}
_LLAMA_BUILDS = {"native-avx512": "native", "native-avx2": "avx2"}


def main() -> None:
    runnable = ["torch", *(f"native-{name}" for name in native.instruction_sets())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=min(os.cpu_count() or 1, 2))
    parser.add_argument("--workloads", default="".join(WORKLOADS))
    parser.add_argument("--ops", nargs="+", choices=TARGETS, default=TARGETS)
    flags = parser.parse_args()

    torch.set_num_threads(flags.threads)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    peers = {ops: _peer(ops, model, flags.threads) for ops in flags.ops if ops in runnable}
    print("| Ops | Workload | Tokens/s | Peer | Tokens/s | Ratio | Range | Target | Of ceiling |")
    print("|---|---|--:|---|--:|--:|--:|--:|--:|")
    for ops, (peer_name, peer) in peers.items():
        with server(SMOLLM, "--device", "cpu", "--ops", ops, "--threads", flags.threads) as running:
            ours = partial(_ours, running.address, model.config.vocab_size)
            ours(WORKLOADS["B"])  # This touches the memory that the rounds use.
            for letter, target in zip(WORKLOADS, TARGETS[ops], strict=True):
                if letter not in flags.workloads:
                    continue
                workload = WORKLOADS[letter]
                best = partial(ceiling.tokens_per_s, ops, flags.threads, model)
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


def _ours(address: str, vocab_size: int, workload: Workload) -> float:
    return workload.tokens_per_s(driver.time_workload(address, workload, vocab_size))


def _peer(ops: str, model: Any, threads: int) -> tuple[str, Engine]:
    if ops in _LLAMA_BUILDS:
        program, weights = llama_build.program(_LLAMA_BUILDS[ops]), llama_peer.write_model(model)
        return "llama.cpp", partial(llama_peer.tokens_per_s, program, weights, threads=threads)
    return "transformers", lambda each: each.tokens_per_s(
        transformers_peer.time_workload(model, each)
    )


if __name__ == "__main__":
    main()
