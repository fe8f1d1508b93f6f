"""Starts a release on loopback, and stops it."""

import contextlib
import os
import random
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .install import FOLDER, fetch_model, install
from .launch import HOST, Launch, Setting, program
from .processes import EngineError, failure, process_group
from .releases import Release

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 900

# These lie below the ports of outgoing connections, which could take ours during the long start.
_PORTS = range(20000, 32000, 2)
_PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OTEL_SDK_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "no_proxy": f"{HOST},localhost",
}
_DEFAULTS = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "TORCHDYNAMO_DISABLE": "1"}


@dataclass(frozen=True)
class Engine:
    """A real engine that was ready when this was made."""

    name: str
    protocol: str
    address: str
    log: Path
    _process: "subprocess.Popen[bytes]"
    _launch: Launch

    def has_ended(self) -> bool:
        fatal = self._launch.fatal
        return self._process.poll() is not None or bool(fatal and _says(self.log, fatal))


@contextlib.contextmanager
def start(
    release: Release,
    flags: Sequence[str] = (),
    *,
    protocol: str | None = None,
    model: str = MODEL,
    port: int | None = None,
) -> Iterator[Engine]:
    """Install a release if need be, and serve a model with it. `flags` are the engine's own."""
    protocol = protocol or release.protocol
    if protocol not in release.services:
        raise EngineError(f"{release.name} serves {' and '.join(release.services)}, not {protocol}")
    if port is not None and not _is_free(port):
        raise EngineError(f"port {port} and the one after it must both be free")
    model_folder, home = fetch_model(model), install(release)
    port = port or next(filter(_is_free, random.sample(_PORTS, len(_PORTS))))
    log = log_path(release, port)
    address = f"http://{HOST}:{port}" if protocol.endswith("-http") else f"{HOST}:{port}"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        setting = Setting(home, model, model_folder, port, Path(scratch), flags)
        launch = release.services[protocol](setting)
        environment = _environment(setting) | dict(launch.environment)
        with process_group(launch.command, log, environment) as process:
            engine = Engine(release.name, protocol, address, log, process, launch)
            _wait_until_ready(engine, port, launch.ready)
            yield engine


def log_path(release: Release, port: int) -> Path:
    return FOLDER / release.name / f"{port}.log"


def _environment(setting: Setting) -> dict[str, str]:
    inherited = dict(os.environ)
    # Compiling torch again in each of the engine's processes would double the start.
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    path = os.pathsep.join([str(program(setting.home, "python").parent), *os.get_exec_path()])
    own = {"PATH": path, "TMPDIR": str(setting.scratch), "PYTHONUNBUFFERED": "1"}
    return _DEFAULTS | inherited | _PRIVATE | own


def _is_free(port: int) -> bool:
    try:
        with socket.create_server((HOST, port)), socket.create_server((HOST, port + 1)):
            return True
    except (OSError, OverflowError):
        return False


def _wait_until_ready(engine: Engine, port: int, ready: str) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not (_says(engine.log, ready) and _is_open(port)):
        if engine.has_ended():
            raise failure(f"{engine.name} ended before it was ready", engine.log)
        if time.monotonic() > deadline:
            raise failure(f"{engine.name} was not ready after {START_SECONDS} s", engine.log)
        time.sleep(0.2)


def _says(log: Path, text: str) -> bool:
    return text.encode() in log.read_bytes()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
