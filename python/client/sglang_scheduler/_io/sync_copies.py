"""Several blocking calls, read as one."""

import queue
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import grpc

from sglang_scheduler._transport import READ_AHEAD


class Copies:
    """Yields each call's replies with its index, as they come. One thread reads, and any cancels.

    A call can only be waited for alone, so each has a thread until it ends. Reading them in turn
    could wait for one that the server will not start until another has been read. The first
    failure cancels the other calls, and so does dropping this object, which no thread refers to.
    """

    def __init__(self, calls: Sequence[Any]) -> None:
        self._arrivals: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._permits: list[queue.SimpleQueue[bool]] = [queue.SimpleQueue() for _ in calls]
        self._open = len(calls)
        self.trailing_metadata = calls[0].trailing_metadata
        self.cancel = weakref.finalize(self, _cancel, calls, self._permits)
        self.cancel.atexit = False
        for index, call in enumerate(calls):
            arguments = index, call, self._arrivals, self._permits[index]
            threading.Thread(target=_forward, args=arguments, daemon=True).start()

    def __next__(self) -> tuple[int, bytes]:
        while self._open:
            index, outcome = arrival = self._arrivals.get()
            if isinstance(outcome, bytes):
                self._permits[index].put(True)
                return arrival
            self._open -= 1
            if outcome is not None:
                self.cancel()
                raise outcome
        raise StopIteration


def _forward(
    index: int,
    call: Any,
    arrivals: "queue.SimpleQueue[tuple[int, Any]]",
    permits: "queue.SimpleQueue[bool]",
) -> None:
    """Pass on each reply, and then the failure or None. A slow reader holds the server back."""
    is_read = True
    try:
        for count, reply in enumerate(call, 1):
            arrivals.put((index, reply))
            if count >= READ_AHEAD and is_read:
                is_read = permits.get()
    except grpc.RpcError as error:
        arrivals.put((index, error.with_traceback(None)))
    else:
        arrivals.put((index, None))


def _cancel(calls: Sequence[Any], permits: "Sequence[queue.SimpleQueue[bool]]") -> None:
    for call, gate in zip(calls, permits, strict=True):
        call.cancel()
        gate.put(False)
