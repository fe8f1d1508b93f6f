"""Frees the work that cancelled streams leave on a server, from threads."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from sglang_scheduler._input.request import Request
from sglang_scheduler._transport import ABORT_GRACE_S, Deadline
from sglang_scheduler._wire.rpc import Rpc
from sglang_scheduler.errors import ServerError


class Leftovers:
    """Sends those calls in threads of their own. Any thread may use it.

    The garbage collector may drop a stream inside gRPC's own thread or locks. A call that was made
    or awaited there would never end.
    """

    def __init__(self) -> None:
        self._jobs: dict[threading.Event, tuple[int, str]] = {}  # They have a pid and a request id.

    def freer(
        self, send: Callable[..., Any], calls: Sequence[Rpc[bool]], request: Request
    ) -> Callable[[], None]:
        """Return the function that starts these calls, unless a forked process runs it."""
        pid = os.getpid()
        return lambda: self._free(send, calls, request) if os.getpid() == pid else None

    def wait(self, request_id: str | None = None) -> None:
        """Wait for the calls that have been started so far, for this request or for all."""
        for done, (pid, owner) in self._jobs.copy().items():
            if pid == os.getpid() and request_id in (None, owner):
                done.wait(ABORT_GRACE_S)

    def _free(self, send: Callable[..., Any], calls: Sequence[Rpc[bool]], request: Request) -> None:
        if not threading.main_thread().is_alive():  # Python is exiting, and awaits no new thread.
            _send_all(send, calls, request)
            return

        def work() -> None:
            try:
                _send_all(send, calls, request)
            finally:
                del self._jobs[done]
                done.set()

        done = threading.Event()
        self._jobs[done] = os.getpid(), request.request_id
        threading.Thread(target=work, daemon=False).start()


def _send_all(send: Callable[..., Any], calls: Sequence[Rpc[bool]], request: Request) -> None:
    """The caller has left, so a failure has nobody to go to."""
    deadline = Deadline(ABORT_GRACE_S)
    with contextlib.suppress(grpc.RpcError, ServerError):
        for rpc in calls:
            list(send(rpc.path, rpc.payload, deadline, request.metadata))
