"""Two one-core workers behind smg against one, and each process's share of the CPU. Linux only."""

import argparse
import contextlib
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.servers import SMOLLM, Running, server
from examples.cluster import Gateway, gateway
from sglang_scheduler import SchedulerClient

_PROMPT_TOKENS = 32
_NEW_TOKENS = 32
_DIRECT, _ONE, _TWO = "one worker, direct", "one worker, smg", "two workers, smg"


@dataclass(frozen=True, slots=True)
class Setup:
    """One arrangement of processes to measure."""

    send: Callable[[list[int]], int]  # It returns the number of new tokens.
    pids: Mapping[str, int]


@dataclass(frozen=True, slots=True)
class Run:
    """The figures of one round."""

    tokens_per_s: float
    wall_s: float
    cpu_s: Mapping[str, float]


@contextlib.contextmanager
def pinned_worker(model: str, core: int) -> Iterator[Running]:
    cores = os.sched_getaffinity(0)
    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, {core})  # The worker and all its threads inherit the core.
        try:
            running = stack.enter_context(server(model, "--device", "cpu", "--threads", 1))
        finally:
            os.sched_setaffinity(0, cores)
        yield running


def send_direct(client: SchedulerClient, prompt: list[int]) -> int:
    result = client.generate(prompt, temperature=0, ignore_eos=True, max_new_tokens=_NEW_TOKENS)
    return result.usage.completion_tokens


def send_through(smg: Gateway, model: str, prompt: list[int]) -> int:
    sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": _NEW_TOKENS}
    body = {"model": model, "input_ids": prompt, "sampling_params": sampling}
    return len(smg.call("/generate", body)[0]["output_ids"])


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = int(fields[11]), int(fields[12])
    return (user + system) / os.sysconf("SC_CLK_TCK")


def measure(setup: Setup, prompts: Sequence[list[int]]) -> Run:
    before = {name: cpu_seconds(pid) for name, pid in setup.pids.items()}
    started = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        tokens = sum(pool.map(setup.send, prompts))
    wall_s = time.perf_counter() - started
    if tokens != len(prompts) * _NEW_TOKENS:
        raise SystemExit("a request ended early")
    cpu_s = {name: cpu_seconds(pid) - before[name] for name, pid in setup.pids.items()}
    return Run(tokens / wall_s, wall_s, cpu_s)


def compare(
    setups: Mapping[str, Setup], rounds: int, requests: int, vocab_size: int
) -> dict[str, list[Run]]:
    chance, titles = random.Random(0), list(setups)
    runs: dict[str, list[Run]] = {title: [] for title in titles}
    for turn in range(rounds + 1):
        first = turn % len(titles)
        for title in titles[first:] + titles[:first]:
            # Every run gets new prompts, so that no cache helps.
            prompts = [chance.choices(range(vocab_size), k=_PROMPT_TOKENS) for _ in range(requests)]
            runs[title].append(measure(setups[title], prompts))
    return {title: each[1:] for title, each in runs.items()}  # The first round warms up.


def report(runs: Mapping[str, Sequence[Run]]) -> None:
    median = statistics.median
    for title, each in runs.items():
        profile = ", ".join(
            f"{name} {median(run.cpu_s[name] for run in each):.2f}" for name in each[0].cpu_s
        )
        print(
            f"{title}: {median(run.tokens_per_s for run in each):.0f} tokens/s in "
            f"{median(run.wall_s for run in each):.2f} s; CPU seconds: {profile}"
        )
    for own, base, note in ((_ONE, _DIRECT, ""), (_TWO, _ONE, " (target: 1.7)")):
        pairs = zip(runs[own], runs[base], strict=True)
        ratios = [a.tokens_per_s / b.tokens_per_s for a, b in pairs]
        spread = f"{median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{own} against {base}: {spread}{note}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=32, help="sent at once, in every setup")
    flags = parser.parse_args()
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        raise SystemExit("this benchmark needs two cores")

    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(pinned_worker(flags.model, core)) for core in cores[:2]]
        client = stack.enter_context(SchedulerClient(workers[0].address))
        own = {"client": os.getpid()}
        setups = {_DIRECT: Setup(partial(send_direct, client), {"worker 1": workers[0].pid, **own})}
        for title, behind in ((_ONE, workers[:1]), (_TWO, workers)):
            urls = [f"grpc://{worker.address}" for worker in behind]
            # Overload protection would split a burst unevenly, by a load report that is stale.
            policy = ["--policy", "round_robin", "--disable-worker-overload-protection"]
            smg = stack.enter_context(gateway(["--worker-urls", *urls, *policy]))
            pids = {f"worker {number}": each.pid for number, each in enumerate(behind, 1)}
            pids |= {"smg": smg.process.pid, **own}
            setups[title] = Setup(partial(send_through, smg, flags.model), pids)
        print(f"{flags.requests} requests at once, {_PROMPT_TOKENS} tokens in, {_NEW_TOKENS} out")
        report(compare(setups, flags.rounds, flags.requests, client.model_info().vocab_size))


if __name__ == "__main__":
    main()
