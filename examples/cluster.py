"""Serve the OpenAI API on loopback: the smg gateway in front of two workers, until Ctrl-C."""

import argparse
import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sglang_ref_server.model.cores import default_threads

HOST = "127.0.0.1"
WORKERS = 2
START_TIMEOUT_S = 60
STOP_TIMEOUT_S = 5
# Left alone, smg takes up to a minute to notice a worker that is late or has come back.
QUICK_RECOVERY = [
    *("--worker-startup-check-interval", "1"),
    *("--health-check-interval-secs", "1"),
    *("--cb-timeout-duration-secs", "2"),
]


@dataclass(frozen=True, slots=True)
class Gateway:
    """A running smg process."""

    url: str
    process: subprocess.Popen[str]

    def call(self, path: str, body: object = None) -> Any:
        """POSTs `body` as JSON, or GETs if there is none."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=START_TIMEOUT_S) as reply:
            return json.load(reply)


@contextlib.contextmanager
def child(command: Sequence[str], stdout: int) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_TIMEOUT_S)
            finally:
                process.kill()


@contextlib.contextmanager
def gateway(routing: Sequence[str], port: int = 0) -> Iterator[Gateway]:
    """Yields smg once it has the tokenizer and every worker named in `routing`."""
    with socket.create_server((HOST, port)) as api, socket.create_server((HOST, 0)) as metrics:
        port, metrics_port = api.getsockname()[1], metrics.getsockname()[1]
    command = [sys.executable, "-m", "smg", "launch", "--log-level", "warn", *QUICK_RECOVERY]
    # Both listeners would take every interface, and neither asks for a key.
    command += ["--host", HOST, "--port", str(port)]
    command += ["--prometheus-host", HOST, "--prometheus-port", str(metrics_port)]
    # smg's standard output is a banner and then its log.
    with child([*command, *routing], stdout=2) as process:
        started = Gateway(f"http://{HOST}:{port}", process)
        workers = sum(flag.startswith(("grpc://", "http://")) for flag in routing)
        deadline = time.monotonic() + START_TIMEOUT_S
        while not is_ready(started, workers):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit("The gateway did not start.")
            time.sleep(0.05)
        yield started


def is_ready(smg: Gateway, workers: int) -> bool:
    try:
        smg.call("/readiness")  # One worker is enough for this to succeed.
        return sum(worker["is_healthy"] for worker in smg.call("/workers")["workers"]) == workers
    except OSError:
        return False


def worker_url(worker: subprocess.Popen[str]) -> str:
    assert worker.stdout is not None
    if not (ready := worker.stdout.readline()):
        sys.exit("A worker did not start.")
    print(f"worker {worker.pid}: {ready}", end="", flush=True)
    return ready.split()[1]


def run(model: str, port: int) -> None:
    command = [sys.executable, "-m", "sglang_ref_server", "--model-path", model, "--port", "0"]
    command += ["--threads", str(max(1, default_threads() // WORKERS)), "--log-level", "warning"]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(child(command, subprocess.PIPE)) for _ in range(WORKERS)]
        smg = stack.enter_context(gateway(["--worker-urls", *map(worker_url, workers)], port))
        smg.call("/v1/completions", {"model": model, "prompt": "Hello", "max_tokens": 1})
        print(f"gateway {smg.process.pid}: ready {smg.url}/v1 model={model}", flush=True)

        parts = {"The gateway": smg.process, **{f"Worker {each.pid}": each for each in workers}}
        while True:
            time.sleep(0.2)
            for name, process in parts.items():
                if process.poll() is not None:
                    sys.exit(f"{name} ended with status {process.returncode}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=0, help="the gateway's; 0 picks a free one")
    flags = parser.parse_args()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    print(f"Starting {WORKERS} workers on {flags.model}. Ctrl-C stops everything.", flush=True)
    try:
        run(flags.model, flags.port)
    except KeyboardInterrupt:
        print("Stopped.")
    except OSError as error:
        sys.exit(f"The cluster did not start: {error}")


if __name__ == "__main__":
    main()
