"""The most tokens per second that this machine's memory and arithmetic allow.

Each step costs the larger of its bytes over the bandwidth and its FLOPs over the peak.
"""

import subprocess
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.workloads import Timing, Workload
from sglang_ref_server.model.ops import native

_FLOAT_BYTES = 4
_WEIGHT_BYTES = {"F16": 2, "Q8_0": 34 / 32}


def measure(ops: str, threads: int) -> tuple[float, float]:
    """Measure bytes read and FLOPs per second afresh, since both drift on a shared machine."""
    wide = "avx512" in native.instruction_sets() and ops != "native-avx2"
    output = subprocess.check_output([_program(16 if wide else 8), str(threads)], text=True)
    bandwidth, peak = map(float, output.split())
    return bandwidth, peak


def tokens_per_s(ops: str, threads: int, model: Any, weights: str, workload: Workload) -> float:
    bandwidth, peak = measure(ops, threads)
    config, requests = model.config, workload.requests
    head = config.vocab_size * config.hidden_size
    body = sum(parameter.numel() for parameter in model.model.layers.parameters())
    weight_bytes = (head + body) * _WEIGHT_BYTES[weights]
    per_head = 2 * config.num_hidden_layers * config.head_dim

    def step_s(tokens: int, pairs: float, cached: int) -> float:
        """Bound a step that attends over `pairs` query-key pairs and reads `cached` tokens."""
        products = tokens * body + requests * head + pairs * per_head * config.num_attention_heads
        kv_bytes = cached * per_head * config.num_key_value_heads * _FLOAT_BYTES
        return max(2 * products / peak, (weight_bytes + kv_bytes) / bandwidth)

    shared, own = workload.shared_tokens, workload.own_tokens
    pairs = shared**2 / 2 + requests * own * (shared + own / 2)
    first_s = step_s(shared + requests * own, pairs, 0)
    rest_s = sum(
        step_s(requests, requests * (shared + length), shared + requests * length)
        for length in range(own + 1, own + workload.new_tokens)
    )
    return workload.tokens_per_s(Timing(first_s, first_s + rest_s))


@cache
def _program(lanes: int) -> Path:
    program = Path(f"build/ceiling-{lanes}").absolute()
    program.parent.mkdir(exist_ok=True)
    options = ["-O3", "-march=native", "-ffp-contract=fast", "-pthread", f"-DLANES={lanes}"]
    subprocess.run(["cc", *options, Path(__file__).with_suffix(".c"), "-o", program], check=True)
    return program
