"""Workloads on a GPU, with random weights: A to D beside transformers, and E to G without it.

Needs no network. Each checkpoint is written to a temporary folder (16 GB for the 8B shape), and the
GPU holds the model twice.
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import driver, servers, transformers_peer
from benchmarks.workloads import WORKLOADS, Timing, Workload
from sglang_ref_server.checkpoint.tiny import tokenizer
from sglang_ref_server.model.device import restrain_cudnn
from sglang_scheduler import GenerateOptions

BANDWIDTH_TARGET = 0.7
RATIO_TARGET = 5
STREAMS_TARGET = 25_000  # This is for E on the 1B shape, in tokens a second.
_MANY = Workload(title="256 streams", requests=256, own_tokens=32, new_tokens=128, counts="output")
ALL_WORKLOADS = WORKLOADS | {
    "E": _MANY,
    "F": replace(WORKLOADS["A"], title="one sampled"),
    "G": replace(_MANY, title="256 sampled"),
}
_SAMPLING: dict[str, GenerateOptions] = {
    "F": {"temperature": 0.8, "top_k": 50, "top_p": 0.95},
    "G": {"temperature": 0.8, "top_p": 0.95},
}
# A workload starts no round after this long, so a slow run still ends within ten minutes.
_WORKLOAD_SECONDS = 25
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
SHAPES = {
    "1B": (128256, 2048, 8192, 16, 32, 8, True),
    "8B": (128256, 4096, 14336, 32, 32, 8, False),
    "tiny": (300, 32, 64, 2, 4, 2, False),
}
_CONTEXT_TOKENS = 2048
_POOL_TOKENS = 49152  # This fits any workload, and leaves the rest of the GPU to transformers.
_BANDWIDTH_BYTES = {"cuda": 1 << 31, "cpu": 1 << 22}  # 2 GiB dwarfs a GPU's caches.
_BANDWIDTH_PASSES = 10
_Engine = Callable[[Workload], Timing]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1B", "8B"])
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, default=[*ALL_WORKLOADS])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    parser.add_argument("--ops", default="auto", help="the server's --ops")
    parser.add_argument("--tiny", action="store_true", help="try the script out on the CPU")
    options = parser.parse_args(argv)
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    workloads = {name: ALL_WORKLOADS[name] for name in options.workloads}
    if options.tiny:
        options.device, options.shapes = "cpu", ["tiny"]
        workloads = {name: _shortened(workload) for name, workload in workloads.items()}
    elif not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --tiny tries the script out on the CPU")

    device = torch.device(options.device)
    if on_gpu := device.type == "cuda":
        restrain_cudnn()  # transformers gets the server's settings.
    hardware = torch.cuda.get_device_name(device) if on_gpu else "CPU (these are not GPU figures)"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    bandwidth = measure_bandwidth(device)
    print(f"measured memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
    for shape in options.shapes:
        compare(shape, device, options.ops, workloads, options.rounds, bandwidth)
        gc.collect()
        torch.cuda.empty_cache()


def compare(
    shape: str,
    device: torch.device,
    ops: str,
    workloads: Mapping[str, Workload],
    rounds: int,
    bandwidth: float,
) -> None:
    model = random_model(shape, device)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size="2GB")
        for name, text in tokenizer.files().items():
            Path(folder, name).write_bytes(text.encode())
        flags = ("--device", device, "--ops", ops, "--max-total-tokens", _POOL_TOKENS)
        with servers.server(folder, *flags) as server:
            print(f"\n{shape}: {server.ready_line}")
            refuse_fallback(server.ready_line, device, ops)
            print(f"{'tokens/s':<18}{'rounds':>6}{'server':>10}{'transformers':>14}{'ratio':>8}")
            ours = partial(driver.time_workload, server.address, vocab_size=model.config.vocab_size)
            speeds, ratios = {}, {}
            for name, workload in workloads.items():
                engines: list[_Engine] = [partial(ours, sampling=_SAMPLING.get(name))]
                if name in WORKLOADS:
                    engines.append(partial(transformers_peer.time_workload, model))
                runs = _measure(workload, engines, rounds)
                speeds[name], *peers = map(statistics.median, zip(*runs, strict=True))
                row = f"{name} {workload.title:<16}{len(runs):>6}{speeds[name]:>10.0f}"
                if peers:
                    ratios[name] = statistics.median(first / second for first, second in runs)
                    row += f"{peers[0]:>14.0f}{ratios[name]:>8.2f}"
                print(row, flush=True)
    if "A" in speeds:
        share = speeds["A"] * bytes_per_token(model, workloads["A"]) / bandwidth
        print(f"A: {share:.0%} of memory bandwidth (target {BANDWIDTH_TARGET:.0%})")
    if "B" in ratios:
        print(f"B: {ratios['B']:.2f} times transformers (target {RATIO_TARGET})")
    if "E" in speeds:
        print(f"E: {speeds['E']:,.0f} tokens a second (target {STREAMS_TARGET:,} on the 1B shape)")


def refuse_fallback(ready_line: str, device: torch.device, ops: str) -> None:
    wanted = "triton" if ops == "auto" and device.type == "cuda" else ops
    if wanted != "auto" and f"ops={wanted}" not in ready_line.split():
        raise SystemExit(f"the server fell back from the {wanted} ops; its log above says why")


def _measure(workload: Workload, engines: Sequence[_Engine], rounds: int) -> list[list[float]]:
    """Return each engine's tokens a second in each round, but for a first that warms them up."""
    runs: list[list[float]] = []
    deadline = time.monotonic() + _WORKLOAD_SECONDS
    while len(runs) < 2 or (len(runs) <= rounds and time.monotonic() < deadline):
        runs.append([workload.tokens_per_s(engine(workload)) for engine in engines])
    return runs[1:]


def random_model(shape: str, device: torch.device) -> Any:
    config = transformers.LlamaConfig(
        **dict(zip(_SIZES, SHAPES[shape], strict=True)),
        max_position_embeddings=_CONTEXT_TOKENS,
        bos_token_id=tokenizer.SPECIAL_IDS[tokenizer.BOS],
        eos_token_id=tokenizer.SPECIAL_IDS[tokenizer.EOS],
    )
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def bytes_per_token(model: Any, workload: Workload) -> float:
    """Count what one stream's decode step reads: the weights, and its KV at the mean length."""
    config = model.config
    values = sum(weight.numel() for weight in model.parameters())
    if not config.tie_word_embeddings:  # Only one row of the table is read.
        values -= config.vocab_size * config.hidden_size
    kv_values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    values += kv_values * (workload.prompt_tokens + workload.new_tokens / 2)
    return values * model.dtype.itemsize


def measure_bandwidth(device: torch.device) -> float:
    """Measure bytes per second, as the better of reading a buffer and copying it."""
    source = torch.ones(_BANDWIDTH_BYTES[device.type] // 4, device=device)
    target = torch.empty_like(source)

    def seconds(work: Callable[[], torch.Tensor]) -> float:
        started = time.perf_counter()
        results = [work() for _ in range(_BANDWIDTH_PASSES)]
        results[-1].view(-1)[0].item()  # Reading a value waits for the device.
        return (time.perf_counter() - started) / _BANDWIDTH_PASSES

    read_s = min(seconds(source.sum) for _ in range(3))
    copy_s = min(seconds(partial(target.copy_, source)) for _ in range(3))
    return source.nbytes / min(read_s, copy_s / 2)


def _shortened(workload: Workload) -> Workload:
    limits = {"requests": 2, "shared_tokens": 16, "own_tokens": 8, "new_tokens": 16}
    return replace(workload, **{k: min(getattr(workload, k), v) for k, v in limits.items()})


if __name__ == "__main__":
    main()
