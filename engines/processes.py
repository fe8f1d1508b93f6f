"""Other people's programs, run so that none of their processes outlives its use."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

UV = (sys.executable, "-m", "uv")
PYTHON_VERSION = "3.11"

# Our end of the pipe closes however we die, and the watcher then runs this file.
_WATCHER = shlex.join([sys.executable, "-I", __file__])
_WATCHED = f'exec 3<&0; (read -r _ <&3; exec {_WATCHER}) & exec "$@" </dev/null 3<&-'


class EngineError(Exception):
    """An engine cannot be installed or started. The message is for the user."""


@contextlib.contextmanager
def process_group(
    command: Sequence[str | Path], log: Path, environment: Mapping[str, str] | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a command, and kill it and all its children on leaving."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["sh", "-c", _WATCHED, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )
    with process:
        try:
            yield process
        finally:
            _kill_session(process.pid)


def _kill_session(session: int) -> None:
    """One group would not do, since vllm-rs gives its engine a group of its own."""
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == session and (group := os.getpgid(pid)) != session:
                os.killpg(group, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(session, signal.SIGKILL)  # This comes last, as the watcher is in it.


def run(*command: str | Path, log: Path) -> None:
    with process_group(command, log) as process:
        if process.wait():
            raise failure(f"`{' '.join(map(str, command))}` failed", log)


def failure(what: str, log: Path) -> EngineError:
    ending = "\n".join(log.read_text(errors="replace").splitlines()[-30:])
    return EngineError(f"{what}. The end of {log}:\n{ending}")


if __name__ == "__main__":
    _kill_session(os.getsid(0))
