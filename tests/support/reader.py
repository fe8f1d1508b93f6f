"""Follows a page as its reader would, block by block in one shell.

- A Python or Go block whose first line is a comment with a file's name is saved under that name.
- A shell block is run. A command that ends in `&` is a server, and its ready line is awaited.
- A text block is what the shell block before it prints, with `...` for anything.

Each server listens on a free port in place of the page's.
"""

import contextlib
import doctest
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.paths import ROOT

SAVED_AS = re.compile(r"(?m)^```\w+\n(?:#|//) (\w+\.(?:py|go))$")
_LISTENS_ON = re.compile(r"(--port |--http-port |-listen 127\.0\.0\.1:)(\d+)")
_DONE, _EXITED = "the block is done\n", "the shell has exited\n"


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text("utf-8"))


def installed_environment():
    """The environment of a reader who has installed this checkout."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    # The development tools bring plugins that are slow to load.
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    env["PYTEST_PLUGINS"] = "sglang_ref_server.pytest_plugin"
    return env | {"PATH": path, "CHECKOUT": str(ROOT)}


def follow(page_blocks, folder, env):
    printed = ""
    with _Shell(folder, env) as shell:
        for language, text in page_blocks:
            if language == "sh":
                printed = "".join(map(shell.run, re.split(r"(?<= &\n)", text)))
            elif language == "text":
                matches = doctest.OutputChecker().check_output
                # A line of only dots would otherwise demand a line of its own.
                expected = text.replace("...\n", "...").strip()
                assert matches(expected, printed.strip(), doctest.ELLIPSIS), (text, printed)
            else:
                name = SAVED_AS.match(f"```{language}\n{text}")[1]
                shell.run(f"printf %s {shlex.quote(text)} > {name}\n")


class _Shell:
    """A bash that stops at the first failure, and takes all that it has started with it."""

    def __init__(self, folder, env):
        self._ports = {}  # From the page's to the real ones.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1}
        self._bash = subprocess.Popen(
            ["bash", "-e"], cwd=folder, env=env, encoding="utf-8", start_new_session=True, **pipes
        )
        self._bash.stdin.write(f"trap 'echo {_EXITED.strip()}' EXIT\n")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self._bash, contextlib.suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)

    def run(self, commands):
        """Returns what they printed, with the page's ports."""
        is_server = commands.endswith(" &\n")
        ports = {flag: port for flag, port in _LISTENS_ON.findall(commands) if is_server}
        assert ports or not is_server, "a server's command must name its port"
        commands = _LISTENS_ON.sub(r"\g<1>0", commands)
        # An address that no server of the page has is a KeyError, and is never called.
        commands = re.sub(r"(?<=127\.0\.0\.1:)[1-9]\d+", lambda m: self._ports[m[0]], commands)
        self._bash.stdin.write(f"eval {shlex.quote(commands)} </dev/null; echo {_DONE}")

        printed = ""
        while _DONE not in printed or (is_server and "ready " not in printed):
            printed += self._bash.stdout.readline() or _EXITED
            assert _EXITED not in printed, f"this failed:\n{commands}\nafter printing:\n{printed}"
        for flag, port in ports.items():
            real = r"http_port=(\d+)" if flag == "--http-port " else r"ready \w+://[\d.]+:(\d+)"
            self._ports[port] = re.search(real, printed)[1]
        for port, real in self._ports.items():
            printed = printed.replace(f":{real}", f":{port}")
        return printed.replace(_DONE, "")
