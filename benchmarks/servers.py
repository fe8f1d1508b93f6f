"""Starts the server under test."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True, slots=True)
class Running:
    """A server process that is ready for calls."""

    address: str
    ready_line: str
    pid: int

    @property
    def http_url(self) -> str:
        """The server must have been started with `--http-port`."""
        port = self.ready_line.partition(" http_port=")[2].split()[0]
        return f"http://{self.address.rpartition(':')[0]}:{port}"


@contextlib.contextmanager
def server(model: str, *flags: object, env: Mapping[str, str] | None = None) -> Iterator[Running]:
    command = [sys.executable, "-m", "sglang_ref_server", "--model-path", model, "--port", "0"]
    command += ["--log-level", "warning", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        assert process.stdout is not None
        try:
            if not (line := process.stdout.readline().strip()):
                raise SystemExit("the server did not start")
            yield Running(line.split()[1].removeprefix("grpc://"), line, process.pid)
        finally:
            process.terminate()
