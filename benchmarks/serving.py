"""What sampling, schemas, adapters, HTTP and other features cost or gain, against plain serving."""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import driver
from benchmarks.driver import GREEDY, Call, Trace
from benchmarks.servers import SMOLLM, Running, server
from benchmarks.workloads import WORKLOADS
from sglang_scheduler import GenerateOptions, SchedulerClient
from sglang_scheduler.text import Tokenizer

_VOCAB_SIZE = 49152
_KV_BYTES_PER_TOKEN = 46080
_CPU = ("--device", "cpu")
_SAMPLED: GenerateOptions = {"temperature": 0.8, "top_p": 0.9, "top_logprobs": 5, "seed": 0}
_CODE = '''def summarise(orders):
    """Return the number of orders, their total price and the largest customer."""
    totals = {}
    for order in orders:
        if order.cancelled:
            continue
        price = order.quantity * order.unit_price
        totals[order.customer] = totals.get(order.customer, 0) + price
    largest = max(totals, key=totals.get, default=None)
    return len(orders), sum(totals.values()), largest
'''
_STORY = (
    "Alice moved to the coast in spring, and opened a small bakery beside the harbour. Every "
    "morning before dawn, Alice lit the ovens and listened to the fishing boats going out. The "
    "villagers were slow to trust a stranger, but by autumn they queued in the rain for the bread "
    "that Alice made. When the winter storms closed the road, Alice kept the whole village fed for "
    "nine days."
)
_EDIT = f"Original:\n{_STORY}\n\nWith the name changed to Maria:\nMaria moved"
# SmolLM2 strays from the original here, and invents half of what it writes.
_REWRITE = f"{_CODE}\n# The same function, with `totals` renamed to `sums`:\n{_CODE[:105]}sums ="
_EDIT_TITLE = "copy and edit (target: 2)"
_WRITE_ADAPTER = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
config = peft.LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
peft.get_peft_model(model, config).save_pretrained(sys.argv[2])
"""
_PROSE = "Write a short story about a lighthouse keeper who finds a letter.\n\nThe"


def mixed_arrivals(rounds: int) -> None:
    calls = partial(driver.workload_e, _VOCAB_SIZE)

    with server(SMOLLM, *_CPU) as running:
        driver.run(running.address, calls()[:16])
        runs = []
        for turn in range(rounds):
            order = 1 if turn % 2 else -1
            pair = [
                driver.run(running.address, calls(each)) for each in (_SAMPLED, GREEDY)[::order]
            ]
            runs.append(pair[::order])
    costs = [driver.seconds(own) / driver.seconds(base) - 1 for own, base in runs]
    print(f"E: sampling and logprobs cost {_spread(costs)} against greedy (target: under 15%)")
    for title, traces in zip(("sampled", "greedy"), zip(*runs, strict=True), strict=True):
        rate = statistics.median(_tokens(run) / driver.seconds(run) for run in traces)
        every = [trace for run in traces for trace in run]
        first = _percentiles([trace.arrivals_s[0] - trace.start_s for trace in every])
        between = _percentiles([b - a for trace in every for a, b in pairwise(trace.arrivals_s)])
        print(f"  {title}: {rate:.0f} tokens/s; p50/p90/p99 ms: first {first}, between {between}")


def schema_and_adapter(rounds: int) -> None:
    """Run workload B. The schema asks for more text than fits, so that no sample ends early."""
    text = {"type": "string", "maxLength": 30}
    item = {"properties": {"name": text, "age": {"type": "integer"}}, "required": ["name", "age"]}
    items = {"type": "object", "additionalProperties": False, **item}
    schema = json.dumps({"type": "array", "items": items, "minItems": 30})
    workload = WORKLOADS["B"]

    def seconds(index: int, address: str) -> float:
        params = {"max_new_tokens": workload.new_tokens, "ignore_eos": True}
        params |= {"json_schema": schema} if index == 1 else {}
        fields = {"sampling_params": params, "lora_id": "a" if index == 2 else "", "stream": True}
        return driver.time_raw(address, workload.prompts(_VOCAB_SIZE), fields)

    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-c", _WRITE_ADAPTER, SMOLLM, folder], check=True)
        with server(SMOLLM, *_CPU, "--lora-paths", f"a={folder}") as running:
            runs = []
            for turn in range(rounds + 1):  # The first turn warms up.
                order = [(index + turn) % 3 for index in range(3)]
                runs.append({index: seconds(index, running.address) for index in order})
    for index, title in ((1, "A JSON schema"), (2, "A rank-16 adapter on every linear layer")):
        costs = [1 - run[0] / run[index] for run in runs[1:]]
        print(f"{title} costs {_spread(costs)} of B's throughput (target: under 20%)")


def http(rounds: int) -> None:
    """Run workload B through each port of one server, with the same client."""
    workload = WORKLOADS["B"]
    options: GenerateOptions = {**GREEDY, "max_new_tokens": workload.new_tokens}
    calls = [Call(prompt, options) for prompt in workload.prompts(_VOCAB_SIZE)]
    with server(SMOLLM, *_CPU, "--http-port", 0) as running:
        rates = []
        for turn in range(rounds + 1):  # The first turn warms up.
            order = 1 if turn % 2 else -1
            targets = (running.http_url, running.address)[::order]
            pair = [driver.run(running.address, calls, via=each) for each in targets][::order]
            if any(_tokens(run) != workload.requests * workload.new_tokens for run in pair):
                raise SystemExit("a request ended early")
            rates.append([_tokens(run) / driver.seconds(run) for run in pair])
    own, base = map(statistics.median, zip(*rates[1:], strict=True))
    share = _spread([ours / theirs for ours, theirs in rates[1:]])
    print(f"B over HTTP reaches {share} of gRPC's rate (target: 95%)")
    print(f"  HTTP: {own:.0f} tokens/s; gRPC: {base:.0f} tokens/s")


def speculation(rounds: int) -> None:
    tokenizer = Tokenizer.load(Path(hf_hub_download(SMOLLM, "tokenizer.json")).parent)
    cases: dict[str, tuple[str, GenerateOptions]] = {
        _EDIT_TITLE: (_EDIT, {"max_new_tokens": 75}),
        "loose rewrite": (_REWRITE, {"max_new_tokens": 88}),
        "sampled prose (target: 0.97)": (_PROSE, {**_SAMPLED, "max_new_tokens": 128}),
    }
    with (
        server(SMOLLM, *_CPU, "--speculative-algorithm", "NGRAM") as drafting,
        server(SMOLLM, *_CPU) as plain,
    ):
        for title, (text, options) in cases.items():
            call, ratios = Call(tokenizer.encode(text), {**GREEDY, **options}), []
            for _ in range(3 * rounds):
                (own,), (base,) = (driver.run(each.address, [call]) for each in (drafting, plain))
                if own.token_ids != base.token_ids:
                    raise SystemExit("speculation changed a token")
                if title == _EDIT_TITLE and tokenizer.decode(own.token_ids).count("Maria") != 3:
                    raise SystemExit("the model made no edit")
                ratios.append(_decoding_s(base) / _decoding_s(own))
            print(f"Speculation, {title}: {statistics.median(ratios):.2f} times plain decoding")


def disk_cache(rounds: int) -> None:
    """The files are new, so the system probably reads them from its own cache."""
    chance, runs = random.Random(0), []
    with (
        tempfile.TemporaryDirectory() as folder,
        server(SMOLLM, *_CPU, "--allowed-path", folder, "--hicache-storage-backend", "file") as own,
        SchedulerClient(own.address) as client,
    ):
        for _ in range(rounds):
            prompt, times = chance.choices(range(_VOCAB_SIZE), k=1025), []
            for cached_tokens in (0, 1024):
                client.flush_cache()
                started = time.perf_counter()
                result = client.generate(prompt, max_new_tokens=1)
                times.append(time.perf_counter() - started)
                if result.usage.cached_tokens != cached_tokens:
                    raise SystemExit("the prompt did not come from where it should")
            runs.append(times)
    computed, read = (1000 * statistics.median(times) for times in zip(*runs, strict=True))
    print(f"First token after 1,025: {computed:.0f} ms computed, {read:.0f} ms read from disk")


def memory(_: int) -> None:
    status = "import torch; print(open('/proc/self/status').read())"
    torch_mb = _peak_mb(subprocess.check_output([sys.executable, "-c", status], text=True))
    checkpoint_mb = Path(hf_hub_download(SMOLLM, "model.safetensors")).stat().st_size / 1e6
    largest = WORKLOADS["B"]
    kv_mb = largest.requests * (largest.prompt_tokens + largest.new_tokens) * _KV_BYTES_PER_TOKEN
    with server(SMOLLM, *_CPU) as running:
        for workload in WORKLOADS.values():
            driver.time_workload(running.address, workload, _VOCAB_SIZE)
        peak_mb = _peak_mb(Path(f"/proc/{running.pid}/status").read_text())
    rest_mb = peak_mb - torch_mb - checkpoint_mb - kv_mb / 1e6
    print(
        f"Peak resident memory over A to D: {peak_mb:.0f} MB = torch {torch_mb:.0f} + checkpoint "
        f"{checkpoint_mb:.0f} + KV {kv_mb / 1e6:.0f} + {rest_mb:.0f} (target: under 200)"
    )


def shared_cores(rounds: int) -> None:
    def rate(running: Running) -> float:
        workload = WORKLOADS["A"]
        return workload.tokens_per_s(driver.time_workload(running.address, workload, _VOCAB_SIZE))

    for ops in ("auto", "torch"):
        with (
            server(SMOLLM, *_CPU, "--ops", ops) as first,
            server(SMOLLM, *_CPU, "--ops", ops) as second,
            ThreadPoolExecutor() as pool,
        ):
            ratios = [sum(pool.map(rate, (first, second))) / rate(first) for _ in range(rounds)]
        print(
            f"Two servers at once, --ops {ops}: together {statistics.median(ratios):.2f} times one"
        )


def _spread(shares: Sequence[float]) -> str:
    return f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"


def _tokens(traces: Sequence[Trace]) -> int:
    return sum(len(trace.token_ids) for trace in traces)


def _decoding_s(trace: Trace) -> float:
    return trace.arrivals_s[-1] - trace.arrivals_s[0]


def _percentiles(seconds: Sequence[float]) -> str:
    cuts = statistics.quantiles(seconds, n=100)
    return "/".join(f"{1000 * cuts[percent - 1]:.0f}" for percent in (50, 90, 99))


def _peak_mb(status: str) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024 / 1e6


PARTS: dict[str, Callable[[int], None]] = {
    part.__name__: part
    for part in (
        mixed_arrivals,
        schema_and_adapter,
        http,
        speculation,
        disk_cache,
        memory,
        shared_cores,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    for name in flags.parts:
        PARTS[name](flags.rounds)
