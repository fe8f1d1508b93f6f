"""How well sim, with a profile fitted to our SmolLM2 server, predicts that server on B and E.

The fit sees neither workload. Each round fits anew, between two runs of the real server, so that a
drift of the machine's speed falls on both sides alike.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import driver
from benchmarks.driver import GREEDY, Call
from benchmarks.servers import SMOLLM, server
from benchmarks.workloads import WORKLOADS

TARGET = 0.25
Figures = dict[str, float]


def workloads(vocab_size: int) -> dict[str, list[Call]]:
    b = WORKLOADS["B"]
    prompts = b.prompts(vocab_size)
    return {
        "B": [Call(prompt, {**GREEDY, "max_new_tokens": b.new_tokens}) for prompt in prompts],
        "E": driver.workload_e(vocab_size),
    }


def measure(address: str, vocab_size: int) -> Figures:
    figures = {}
    for name, calls in workloads(vocab_size).items():
        traces = driver.run(address, calls)
        tokens = sum(len(trace.token_ids) for trace in traces)
        if tokens != sum(call.options["max_new_tokens"] or 0 for call in calls):
            raise SystemExit("a request ended early")
        figures[f"{name}: tokens/s"] = tokens / driver.seconds(traces)
        waits_s = [trace.arrivals_s[0] - trace.start_s for trace in traces]
        figures[f"{name}: median ms to first token"] = 1000 * statistics.median(waits_s)
    return figures


def predict(address: str, seconds: float) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.json")
        command = [sys.executable, "-m", "sglang_scheduler.cli", "calibrate", "--target", address]
        command += ["--output", str(profile), "--seconds", str(seconds)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(done.stderr)
        print(" ".join(profile.read_text().split()), flush=True)
        with server("sim", "--sim-profile", profile) as sim:
            return measure(sim.address, 256)  # Lengths and arrivals do not depend on the size.


def main(rounds: int, seconds: float) -> None:
    with server(SMOLLM, "--device", "cpu") as real:
        driver.time_workload(real.address, WORKLOADS["B"], 49152)  # This warms up.
        measured, predicted = [measure(real.address, 49152)], []
        for _ in range(rounds):
            predicted.append(predict(real.address, seconds))
            measured.append(measure(real.address, 49152))
    for name in measured[0]:
        reals, sims = ([figures[name] for figures in runs] for runs in (measured, predicted))
        errors = [sim / statistics.fmean(reals[at : at + 2]) - 1 for at, sim in enumerate(sims)]
        error = statistics.median(errors)
        print(
            f"{name}: real {statistics.median(reals):.0f} ({min(reals):.0f} to {max(reals):.0f}), "
            f"sim {statistics.median(sims):.0f}; off by {error:+.0%} "
            f"({min(errors):+.0%} to {max(errors):+.0%}), target {TARGET:.0%}: "
            f"{'met' if abs(error) <= TARGET else 'MISSED'}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60, help="for each calibration")
    main(**vars(parser.parse_args()))
