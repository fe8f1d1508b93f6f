"""The server's side of a trainer's torch.distributed group.

The rank itself is a process of its own, `rank.py`. Nothing can interrupt torch while it joins or
receives, and gloo ends its process if the trainer broadcasts more bytes than were announced.
"""

import contextlib
import dataclasses
import enum
import json
import socket
import struct
import subprocess
from collections.abc import Callable, Iterable, Iterator

from ... import processes
from ...backend import GroupOptions, PeerError, RawTensor
from ...cancellation import on_cancel, stop_if_cancelled

REPORT = struct.Struct("B300s")  # A report has an `Outcome`, and the reason for a failure.


class Outcome(enum.IntEnum):
    DONE = 0
    FAILED = 1
    NO_MEMORY = 2


class Group:
    """The `Receiver` for one group. A cancelled join or receive kills the rank's process."""

    def __init__(self, options: GroupOptions, device: str) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = processes.start(
                f"{__package__}.rank", stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        with self._closing_on_failure():
            self._send([device, dataclasses.asdict(options)])
            self._read_report()

    def expect(self, tensors: Iterable[tuple[str, tuple[int, ...]]], is_flat: bool) -> None:
        with self._closing_on_failure():
            self._send([list(tensors), is_flat])
            self._socket.recv(1, socket.MSG_PEEK)

    def receive(self, tensors: Iterable[RawTensor], count: Callable[[int], None]) -> None:
        with self._closing_on_failure():
            for raw in tensors:
                self._read_report()
                self._fill(memoryview(raw.data))
                count(len(raw.data))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            with on_cancel(self._process.kill):
                yield
            stop_if_cancelled()
        except BaseException:
            self.close()
            raise

    def _send(self, value: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The next read reports that the process ended.
            self._process.stdin.write(json.dumps(value).encode() + b"\n")
            self._process.stdin.flush()

    def _read_report(self) -> None:
        self._fill(memoryview(report := bytearray(REPORT.size)))
        outcome, reason = REPORT.unpack(report)
        if outcome != Outcome.DONE:
            error_type = MemoryError if outcome == Outcome.NO_MEMORY else PeerError
            raise error_type(reason.rstrip(b"\0").decode(errors="ignore"))

    def _fill(self, rest: memoryview) -> None:
        while rest:
            if not (size := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise PeerError("its process ended, as after a broadcast larger than announced")
            rest = rest[size:]
