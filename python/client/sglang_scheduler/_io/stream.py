"""The life of one generation, apart from waiting for its messages."""

import abc
import dataclasses
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn

from grpc import StatusCode

from sglang_scheduler import _transport
from sglang_scheduler._calls.generate_call import GenerateCall, read_copy
from sglang_scheduler._input.request import Request
from sglang_scheduler._output.demux import Demux
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire.rpc import StreamRpc
from sglang_scheduler.errors import ContextLengthError, SchedulerError, ServerError
from sglang_scheduler.types import Completion, Delta, GenerateResult, Usage

CallLater = Callable[[float, Callable[[], None]], object]
_ABORTED = "Request aborted"
_GRACE_LOOKS = 4


class BaseStream(abc.ABC):
    """Turns one request's messages into events. A subclass does the sending and the waiting.

    One thread or task reads it, and any other may only abort it. It ends with one outcome, a result
    or an error, which the reader gets after all the events that came before it.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._events: deque[Delta | Completion] = deque()
        self._demux = Demux(request, None, self._events)
        self._cancel_call: Callable[[], object] = lambda: None
        self._free_leftovers: weakref.finalize[[], BaseStream] | None = None
        self._call_ids: list[str] = []
        self._aborted = False
        self._abort_was_sent = False
        self._has_heard = self._is_ending = False
        self._awaited: object | None = None  # Each wait for a message puts a new object here.
        self._outcome: GenerateResult | SchedulerError | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be pickled or copied, but its client and its result can")

    @property
    def request_id(self) -> str:
        """The name that the client's `abort` takes."""
        return self._request.request_id

    @property
    def usage(self) -> Usage:
        """The token counts of what has been read so far."""
        return self._demux.usage()

    @abc.abstractmethod
    def _send(self, call: GenerateCall) -> None:
        """Make the calls, in place of any earlier ones, and pass them to `_begin`."""

    @abc.abstractmethod
    def _call_later(self, delay_s: float, function: Callable[[], None]) -> object: ...

    def _begin(self, call: GenerateCall, cancel: Callable[[], object]) -> None:
        self._call, first = call, call.rpcs[0]
        self._read: Callable[[Any], Update | None] = first.read
        if len(call.rpcs) > 1:
            self._read = partial(read_copy, call.rpcs)
        self._explain = first.explain
        self._call_ids = [rpc.request_id for rpc in call.rpcs]
        self._client_stops = call.client_stops
        self._dialect = call.dialect
        self._demux = Demux(call.request, call.tokenizer, self._events, call.prompt_ids)
        self._cancel_call = cancel
        self._prompt_length, self._longest_prompt = len(call.prompt_ids), call.longest_prompt

    def _other_ids(self) -> list[str]:
        """Return the ids, other than the request's own, by which the server knows its calls."""
        ids = self._call_ids if self._outcome is None else ()
        return [each for each in ids if each not in ("", self.request_id)]

    def _on_leaving(self, free_leftovers: Callable[[], object], *, at_exit: bool) -> None:
        """Run this once if the call ends early, even because the stream is dropped."""
        self._free_leftovers = weakref.finalize(self, free_leftovers)
        self._free_leftovers.atexit = at_exit

    def _cancel(self) -> None:
        """Cancel the call, and free what that leaves running. Any thread may do so."""
        # The duty is taken first, so that it is done on return and not by the woken reader.
        duty = self._free_leftovers and self._free_leftovers.detach()
        self._cancel_call()
        if duty:
            duty[1]()

    def _abort(self) -> None:
        """End the request, from any thread. The reader sees the cancellation and does the rest."""
        self._aborted = True
        self._cancel()

    def _end_once_silent(self, call_later: CallLater) -> None:
        """Cancel after an Abort, but only once the reader waits in vain, so no message is lost."""
        reference, awaited = weakref.ref(self), self._awaited

        def check() -> None:
            stream = reference()
            if stream is None or stream._aborted or stream._outcome is not None:
                return
            if awaited is not None and stream._awaited is awaited:
                stream._abort()
            else:
                stream._end_once_silent(call_later)

        call_later(_transport.ABORT_GRACE_S, check)

    def _end_other_copies(self) -> None:
        """An Abort misses a copy that has yet to arrive. The rest get time to end unaided."""
        if len(self._call.rpcs) > 1 and not self._is_ending:
            self._is_ending = True
            self._end_after_waiting(_GRACE_LOOKS)

    def _end_after_waiting(self, looks: int) -> None:
        """Cancel once so many looks find the reader waiting. A slow one loses no message."""
        reference = weakref.ref(self)

        def look() -> None:
            stream = reference()
            if stream is None or stream._aborted or stream._outcome is not None:
                return
            if left := looks - (stream._awaited is not None):
                stream._end_after_waiting(left)
            else:
                stream._abort()

        self._call_later(_transport.ABORT_GRACE_S / _GRACE_LOOKS, look)

    def _on_message(self, data: object) -> None:
        had_heard, self._awaited, self._has_heard = self._has_heard, None, True
        try:
            update, stops = self._read(data), self._client_stops
            if update is not None and stops is not None:
                update = stops.apply(update)
            if update is not None:
                if update.finish is not None and update.finish.reason == "abort":
                    self._check_abort_was_asked_for()
                    self._end_other_copies()
                self._demux.feed(update)
            if stops is not None and stops.leaves_nothing_to_wait_for:
                self._abort()
                self._on_end(None)
        except SchedulerError as error:
            if self._confirms_our_abort(error):
                self._abort()
                self._on_end(None)
                return
            if isinstance(error, ServerError):
                if had_heard:
                    error.partial = self._demux.so_far([])
                elif rpcs := self._call.second_try(error):
                    self._try_instead(rpcs)
                    return
            self._outcome = error
            self._cancel()

    def _gets_round(self, error: ServerError) -> bool:
        """Send an amended request, if the call's status is a refusal that one would avoid."""
        rpcs = () if self._has_heard or self._aborted else self._call.second_try(error)
        if rpcs:
            self._try_instead(rpcs)
        return bool(rpcs)

    def _try_instead(self, rpcs: Sequence[StreamRpc[Update]]) -> None:
        if self._abort_was_sent:  # The Abort came too late for one try, and too early for the next.
            self._abort()
            self._on_end(None)
            return
        self._cancel_call()
        self._has_heard = False
        self._send(dataclasses.replace(self._call, rpcs=rpcs, second_try=lambda _: ()))

    def _check_abort_was_asked_for(self) -> None:
        if self._dialect.refuses_by_abort and not (self._aborted or self._abort_was_sent):
            length, limit = self._prompt_length, self._longest_prompt
            if 0 < limit < length:
                message = (
                    f"the server aborted a prompt of {length} tokens, and its limit is {limit}"
                )
                raise ContextLengthError(StatusCode.ABORTED, message, length, limit)
            raise ServerError(
                StatusCode.ABORTED,
                f"the server aborted the request, and the protocol {self._dialect.name} gives no "
                "reason. The prompt may be too long or a constraint invalid, or another client "
                "sent Abort",
            )

    def _confirms_our_abort(self, error: SchedulerError | None) -> bool:
        """SGLang's own servers may answer an Abort with an error on the stream."""
        return self._abort_was_sent and isinstance(error, ServerError) and error.message == _ABORTED

    def _pause_before_retry(self, error: ServerError, retries: _transport.Retries) -> float | None:
        """Once output has come, a second try could repeat or contradict it."""
        if self._request.turn:  # The session may have kept it, although no reply came.
            return None
        return None if self._has_heard or self._aborted else retries.pause_s(error)

    def _on_end(
        self, error: ServerError | None, trailers: Iterable[tuple[str, str]] | None = None
    ) -> None:
        if self._free_leftovers is not None:
            if error is None:
                self._free_leftovers.detach()
            else:
                self._free_leftovers()
        was_cancelled = self._aborted and (error is None or error.code is StatusCode.CANCELLED)
        if was_cancelled or self._confirms_our_abort(error):
            self._demux.abort()
            error = None
        if error is not None:
            if self._has_heard:
                error.partial = self._demux.so_far([])
            self._outcome = self._explain(error)
            return
        joined = next((value for key, value in trailers or () if key == "weight-versions"), "")
        try:
            self._outcome = self._demux.end(joined.split(",") if joined else [])
        except SchedulerError as incomplete:
            self._outcome = incomplete

    def _result(self) -> GenerateResult:
        """A failure is raised each time, so that a cut stream never passes for a whole one."""
        assert self._outcome is not None
        if isinstance(self._outcome, SchedulerError):
            raise self._outcome
        return self._outcome
