"""The life of one Generate call, apart from waiting for its messages."""

from collections import deque
from collections.abc import Callable

from grpc import StatusCode

from sglang_scheduler._demux import Demux
from sglang_scheduler._request import Request
from sglang_scheduler._session import GenerateCall
from sglang_scheduler.errors import SchedulerError, ServerError
from sglang_scheduler.types import Completion, Delta, GenerateResult, Usage


class BaseStream:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._events: deque[Delta | Completion] = deque()
        self._demux = Demux(request, None, self._events)
        self._cancel_call: Callable[[], object] = lambda: None
        self._aborted = False
        self._outcome: GenerateResult | SchedulerError | None = None

    @property
    def request_id(self) -> str:
        """The name that the client's `abort` takes."""
        return self._request.request_id

    @property
    def usage(self) -> Usage:
        """The token counts of what has been read so far."""
        return self._demux.usage()

    def _begin(self, call: GenerateCall, cancel: Callable[[], object]) -> None:
        self._read = call.read
        self._demux = Demux(self._request, call.tokenizer, self._events)
        self._cancel_call = cancel

    def _abort(self) -> None:
        """Safe from any thread: the reader sees the cancellation and does the rest.

        Cancelling frees the work on every server. Abort is not sent as well, because upstream
        would also end each request whose id starts with this one.
        """
        self._aborted = True
        self._cancel_call()

    def _on_message(self, data: bytes) -> None:
        try:
            if (update := self._read(data)) is not None:
                self._demux.feed(update)
        except SchedulerError as error:
            self._outcome = error
            self._cancel_call()

    def _on_end(self, error: ServerError | None) -> None:
        if self._aborted and (error is None or error.code is StatusCode.CANCELLED):
            self._demux.abort()
            error = None
        try:
            self._outcome = error or self._demux.end()
        except SchedulerError as incomplete:
            self._outcome = incomplete

    def _result(self) -> GenerateResult:
        """A failure is raised each time, so that a cut stream never passes for a whole one."""
        assert self._outcome is not None
        if isinstance(self._outcome, SchedulerError):
            raise self._outcome
        return self._outcome
