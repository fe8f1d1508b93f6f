"""Real servers on loopback: in this process, or as the installed command."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

from sglang_ref_server import app
from sglang_ref_server.config import ServerConfig

COMMAND = [sys.executable, "-m", "sglang_ref_server"]


@contextlib.contextmanager
def serve(model_path="tiny", **flags):
    """Yields the fields of an `app.Server` on a thread. `flags` are ServerConfig's fields."""
    defaults = {"port": 0, "device": "cpu"}
    # A model's threads spin while they wait, which would take the other test processes' cores.
    if "PYTEST_XDIST_WORKER" in os.environ and model_path != "sim":
        defaults["threads"] = 1
    config = ServerConfig(model_path=str(model_path), **{**defaults, **flags})
    started = Future()

    async def main():
        try:
            async with app.serving(config) as (server,):
                started.set_result((server, asyncio.get_running_loop()))
                await server.worker.stopping.wait()
        except BaseException as error:
            if started.done():
                raise
            started.set_exception(error)

    def soon(function):
        with contextlib.suppress(RuntimeError):  # It has stopped already.
            loop.call_soon_threadsafe(function)

    thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
    thread.start()
    server, loop = started.result()
    worker = server.worker
    scheme, host = "https" if config.tls_cert else "http", server.address.rpartition(":")[0]
    try:
        yield SimpleNamespace(
            address=server.address,
            http_url=server.http_port and f"{scheme}://{host}:{server.http_port}",
            deployment=worker.deployment,
            worker=worker,
            metrics_port=server.metrics_port,
            bootstrap_port=server.ports.bootstrap,
            loop_held=lambda: _held(soon),
            begin_drain=lambda: soon(worker.stopping.set),
        )
    finally:
        soon(lambda: (worker.stopping.set(), worker.cut_drain_short()))
        thread.join()


@contextlib.contextmanager
def spawn(*flags, command=COMMAND, **popen):
    """Yields a process with `.address`, and `.facts` from its ready line."""
    arguments = [*command, "--port", "0", *map(str, flags)]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            line = process.stdout.readline()
            ready = re.fullmatch(r"ready grpc://(\S+) (.*)\n", line)
            assert ready, f"the server printed {line!r}"
            process.address = ready[1]
            process.facts = {
                key: json.loads(value) if value.startswith('"') else value
                for key, value in re.findall(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)', ready[2])
            }
            if port := process.facts.get("http_port"):
                process.http_url = f"http://{process.address.rpartition(':')[0]}:{port}"
            yield process
        finally:
            process.kill()


def engine_held(server):
    """Stops the engine between two steps. Requests sent inside the block then start together."""
    return _held(server.worker.engine.core.call)


def have_reached_engine(server, count):
    """Whether so many requests are open, and none still waits for its images or its grammar."""
    engine = server.worker.engine
    with server.loop_held():  # Otherwise a request may be counted, and not yet handed over.
        return engine.open_requests == count and not engine.preparing_requests


@contextlib.contextmanager
def _held(run_on_thread):
    held, release = threading.Event(), threading.Event()
    run_on_thread(lambda *_: (held.set(), release.wait()))
    held.wait()
    try:
        yield
    finally:
        release.set()


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return value
