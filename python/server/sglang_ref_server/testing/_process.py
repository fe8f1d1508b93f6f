"""The server as a child process: its command line, its ready lines, its log and its end."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_READY = re.compile(r"ready grpcs?://(\S+)(.*)")
_FACT = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)')
_EXIT_TIMEOUT_S = 10.0
_KEY_VARIABLES = {"api_key": "SGLANG_API_KEY", "admin_api_key": "SGLANG_ADMIN_API_KEY"}


class StartError(RuntimeError):
    """The server did not get ready. The text ends with what it said."""


@dataclass(frozen=True, slots=True)
class Ready:
    """One worker's ready line, parsed."""

    address: str
    facts: Mapping[str, str]


class Process:
    """A server process, which is ready once the constructor returns.

    Its standard input is a pipe from this process, so it stops however this process ends. A reader
    thread fills `ready` and then copies the child's output to the log.
    """

    def __init__(self, flags: Mapping[str, object], workers: int, timeout_s: float | None) -> None:
        self.ready: list[Ready] = []
        self._settled = threading.Event()
        # A file never fills as a pipe does, and holds a line as soon as it is written.
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._final_log = b""
        # A stray key would lock the tests out, and one on the command line shows in `ps`.
        environment, flags = dict(os.environ), dict(flags)
        for flag, variable in _KEY_VARIABLES.items():
            environment.pop(variable, None)
            if (key := flags.pop(flag, None)) is not None:
                environment[variable] = str(key)
        self._child = subprocess.Popen(
            [sys.executable, "-m", "sglang_ref_server", *_arguments(flags)],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the tests, whose clean-up may need the server.
        )
        self.pid = self._child.pid
        self._reader = threading.Thread(target=self._read_output, args=(workers,), daemon=True)
        self._reader.start()
        try:
            self._await_ready(workers, timeout_s)
        except BaseException:
            self.kill()
            raise

    def is_running(self) -> bool:
        return self._child.poll() is None

    def log_size(self) -> int:
        return len(self._final_log) if self._log.closed else os.fstat(self._log.fileno()).st_size

    def log(self, start: int = 0) -> bytes:
        if self._log.closed:
            return self._final_log[start:]
        return os.pread(self._log.fileno(), self.log_size() - start, start)

    def stop(self, grace_s: float) -> None:
        try:
            # The first signal drains, and the second aborts what is left.
            for timeout_s in (grace_s, _EXIT_TIMEOUT_S):
                self._child.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(timeout_s)
        finally:
            self.kill()

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
        self._reader.join(_EXIT_TIMEOUT_S)
        self._final_log = self.log()
        assert self._child.stdin is not None
        self._child.stdin.close()
        self._log.close()

    def _await_ready(self, workers: int, timeout_s: float | None) -> None:
        if not self._settled.wait(timeout_s):
            problem = f"was not ready within start_timeout_s, {timeout_s} s"
        elif len(self.ready) < workers:
            problem = f"exited with status {self._child.wait(_EXIT_TIMEOUT_S)}"
        else:
            return
        said = self.log().decode(errors="replace")
        raise StartError(f"sglang-ref-server {problem}\n{said}".rstrip())

    def _read_output(self, workers: int) -> None:
        assert self._child.stdout is not None
        with self._child.stdout as output:
            for line in output:
                if len(self.ready) < workers and (ready := _parse_ready(line)):
                    self.ready.append(ready)
                    if len(self.ready) == workers:
                        self._settled.set()
                else:  # A logit processor may print.
                    self._log.write(line)
        self._settled.set()


def _parse_ready(line: bytes) -> Ready | None:
    if not (found := _READY.search(line.decode(errors="replace"))):
        return None
    pairs = _FACT.findall(found[2])
    return Ready(found[1], {key: json.loads(v) if v[0] == '"' else v for key, v in pairs})


def _arguments(flags: Mapping[str, object]) -> Iterator[str]:
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            yield flag
        elif value is not None and value is not False:
            for each in value if isinstance(value, list | tuple) else [value]:
                yield f"{flag}={os.fspath(each) if isinstance(each, os.PathLike) else each}"
