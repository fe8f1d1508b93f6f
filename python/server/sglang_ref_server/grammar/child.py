"""The server's end of a child process, and the positions of a grammar that stays there."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import threading
import time
import weakref
from typing import Any

from .. import processes
from .child_main import MEMORY_BYTES, START
from .lark import GrammarError
from .matcher import Position, Vocabulary
from .source import Kind

_START_S = 60.0
# The child itself holds a mask to its limit of CPU time. This one is for a child that hangs.
_MASK_S = 5.0
_READ_BYTES = 1 << 18


class TooSlow(Exception):
    """The child had not finished in time, and was killed."""


def greeting(vocabulary: Vocabulary) -> bytes:
    """Return the first message for a child."""
    tokens = [token.decode("latin-1") for token in vocabulary.tokens]
    return _line(tokens, vocabulary.specials, vocabulary.ends)


class Child:
    """A process that compiles one grammar at a time, and can then compute the last one's masks.

    The event loop uses it until `host`, and the engines' threads after that. The process ends when
    a compile is cancelled or late, when nothing refers to this object, and when the server ends.
    """

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = processes.start(
                f"{__package__}.child_main",
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"RUST_BACKTRACE": "0"},
            )
        self._socket.setblocking(False)
        self._was_killed = False
        self._turn, self._numbers = threading.Lock(), itertools.count(START + 1)
        weakref.finalize(self, _release, self._process, self._socket)
        threading.Thread(target=self._process.wait, name="grammar child", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return not self._was_killed and self._process.returncode is None

    def kill(self) -> None:
        self._was_killed = True
        self._process.kill()

    async def greet(self, message: bytes) -> None:
        await self._exchange(message, _START_S)

    async def compile(self, kind: Kind, text: str, timeout_s: float) -> dict[str, Any]:
        return await self._exchange(_line("compile", kind, text), timeout_s)

    def host(self, report: dict[str, Any]) -> "HostedPosition":
        """Leave the grammar that was just compiled in the child, and return its start."""
        self._socket.settimeout(_MASK_S)
        return HostedPosition(self, START, base64.b64decode(report["allowed"]), report["must_end"])

    def copy(self, original: int) -> int:
        self.tell("copy", number := next(self._numbers), original)
        return number

    def tell(self, *message: object) -> None:
        """Any thread may call this at any time, since so short a message is sent in one piece."""
        with contextlib.suppress(OSError):  # The next `ask` reports a child that has gone.
            self._socket.sendall(_line(*message))

    def ask(self, *message: object) -> dict[str, Any] | None:
        """Return None if the child has ended or hangs."""
        reply = bytearray()
        with self._turn:
            with contextlib.suppress(OSError):
                self._socket.sendall(_line(*message))
                while self.is_alive and (part := self._socket.recv(_READ_BYTES)):
                    if (reply := reply + part).endswith(b"\n"):
                        return dict(json.loads(reply))
            self.kill()
        return None

    async def _exchange(self, message: bytes, timeout_s: float) -> dict[str, Any]:
        loop, reply = asyncio.get_running_loop(), bytearray()
        timer = loop.call_later(timeout_s, self.kill)
        try:
            with contextlib.suppress(ConnectionError):
                await loop.sock_sendall(self._socket, message)
                while part := await loop.sock_recv(self._socket, _READ_BYTES):
                    reply += part
                    if part.endswith(b"\n") and not self._was_killed:
                        return dict(json.loads(reply))
            if self._was_killed:
                raise TooSlow
            raise _cause_of_death(await asyncio.to_thread(self._process.wait))
        except BaseException:
            self.kill()
            raise
        finally:
            timer.cancel()


class HostedPosition(Position):
    """The `Constraint` of a matcher in a child. It keeps that child alive."""

    def __init__(self, child: Child, number: int, allowed: bytes, must_end: bool) -> None:
        super().__init__(allowed, must_end)
        self._child, self._number = child, number

    def __del__(self) -> None:
        self._child.tell("drop", self._number)

    def copy(self) -> "HostedPosition":
        number = self._child.copy(self._number)
        return HostedPosition(self._child, number, self.allowed, self.must_end)

    def advance(self, token_id: int) -> str | None:
        started = time.monotonic()
        if (reply := self._child.ask("advance", self._number, token_id)) is None:
            return "the constraint ran out of time or memory"
        self._throttle(time.monotonic() - started)
        if "allowed" in reply:
            self.allowed = base64.b64decode(reply["allowed"])
            self.must_end, self.ended = reply["must_end"], reply["ended"]
        problem: str | None = reply["problem"]
        return problem


def _line(*values: object) -> bytes:
    return json.dumps(values).encode() + b"\n"


def _cause_of_death(status: int) -> Exception:
    if -status in (signal.SIGABRT, signal.SIGKILL):
        return GrammarError(f"takes over {MEMORY_BYTES >> 20} MiB to compile, or all that is free")
    if -status in (signal.SIGSEGV, signal.SIGBUS):
        return GrammarError("is nested too deeply")
    return RuntimeError(f"the process that compiles grammars ended with status {status}")


def _release(process: "subprocess.Popen[bytes]", connection: socket.socket) -> None:
    assert process.stdin is not None
    process.kill()
    process.stdin.close()
    connection.close()
