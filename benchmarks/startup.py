"""Time to import the client, and from starting a process to its first token."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from benchmarks.servers import SMOLLM, server
from sglang_scheduler import SchedulerClient

ROUNDS = 7
PROMPT = [504, 3575, 282, 4649, 314]
TRANSFORMERS = f"""
import torch, transformers
transformers.logging.disable_progress_bar()
model = transformers.AutoModelForCausalLM.from_pretrained(
    {SMOLLM!r}, dtype=torch.float32, local_files_only=True
)
print(model(torch.tensor([{PROMPT}])).logits[0, -1].argmax(), flush=True)
"""


def seconds_to_first_line(code: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if not process.stdout.readline():
            raise SystemExit(f"this failed: {code}")
        return time.perf_counter() - started


def seconds_to_import(module: str) -> float:
    return seconds_to_first_line(f"import {module}; print(flush=True)")


def seconds_to_first_token() -> float:
    started = time.perf_counter()
    with server(SMOLLM, "--device", "cpu") as running, SchedulerClient(running.address) as client:
        client.generate(PROMPT, max_new_tokens=1)
        return time.perf_counter() - started


def main() -> None:
    cases: dict[str, Callable[[], float]] = {
        "import sglang_scheduler": lambda: seconds_to_import("sglang_scheduler"),
        "import SchedulerClient from it": lambda: seconds_to_first_line(
            "from sglang_scheduler import SchedulerClient; print(flush=True)"
        ),
        "import upstream's stubs": lambda: seconds_to_import(
            "smg_grpc_proto.generated.sglang_scheduler_pb2_grpc"
        ),
        "import torch": lambda: seconds_to_import("torch"),
        "first token, sglang-ref-server": seconds_to_first_token,
        "first token, transformers": lambda: seconds_to_first_line(TRANSFORMERS),
    }
    # The first round only fills the download and file caches.
    _, *rounds = ({name: measure() for name, measure in cases.items()} for _ in range(ROUNDS + 1))
    print(f"Seconds in a new process, the interpreter included; median (range) of {ROUNDS}")
    for name in cases:
        times = [round_[name] for round_ in rounds]
        print(f"{name:32}{statistics.median(times):6.2f}  ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    main()
