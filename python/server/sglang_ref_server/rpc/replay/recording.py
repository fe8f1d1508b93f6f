"""A recording's calls, sorted by what they asked for."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from sglang_scheduler._recording import file
from sglang_scheduler._recording.call import Call
from sglang_scheduler._recording.endings import is_finished
from sglang_scheduler._recording.protocol import protocol_of, services_of

from ...cancellation import stop_if_cancelled
from ...config import ServerConfig, StartupError
from ...worker import limits
from ...worker.errors import CallError, ErrorKind, quote
from . import differences
from .request import Request, read_request

_MOST_DIFFERENCES = 8
_SUMMARY_CHARS, _LINE_CHARS = 400, 300


@dataclass(eq=False)
class Recorded:
    """One call of the recording."""

    number: int  # The first to start has 1.
    call: Call
    request: Request
    is_finished: bool

    @functools.cached_property
    def fields(self) -> differences.Fields:
        return differences.fields_of(self.request)


class Recording:
    """It never changes once it is made, so a server's workers and any thread may share it."""

    def __init__(self, calls: Sequence[Call], protocol: str) -> None:
        self.calls, self.protocol = calls, protocol
        self.services = services_of(protocol)
        self._equal: dict[object, list[Recorded]] = {}
        self._statuses: dict[str, set[str | None]] = {}
        self._refusals: dict[str, Recorded] = {}
        self._aborted: set[str] = set()
        for number, call in enumerate(calls, 1):
            request = read_request(call.method, call.requests, protocol, is_live=False)
            recorded = Recorded(number, call, request, is_finished(call, protocol))
            self._statuses.setdefault(call.method, set()).add(call.status)
            if call.status == "UNIMPLEMENTED":
                self._refusals.setdefault(call.method, recorded)
            if call.requests:  # A call may end before its first message.
                self._equal.setdefault(request.key, []).append(recorded)
            if request.name == "Abort":
                self._aborted.update(request.ids)

    def has(self, method: str) -> bool:
        return method in self._statuses

    def matches(self, request: Request) -> Sequence[Recorded]:
        return self._equal.get(request.key, ())

    def refusal(self, method: str) -> Recorded | None:
        """Return the engine's answer to a method that it did not serve, whatever was asked."""
        return self._refusals[method] if self._statuses.get(method) == {"UNIMPLEMENTED"} else None

    def was_aborted(self, recorded: Recorded) -> bool:
        return recorded.is_finished and not self._aborted.isdisjoint(recorded.request.ids)

    def why_no_match(self, request: Request) -> CallError:
        """This compares the request with each recorded one, so it is not for the event loop."""
        sent = differences.fields_of(request)

        def distance(recorded: Recorded) -> float:
            stop_if_cancelled()
            return differences.distance(recorded.fields, sent)

        firsts = (group[0] for group in self._equal.values())
        alike = (each for each in firsts if _are_comparable(each.request, request))
        if (nearest := min(alike, key=distance, default=None)) is None:
            problem = f"the recording has no call of {quote(request.method)}"
            return CallError(ErrorKind.UNSUPPORTED, problem)
        if request.kind is None and nearest.request.kind is not None:
            problem = f"the request is not a valid {nearest.request.kind.__name__}"
            return CallError(ErrorKind.INVALID, problem)
        return CallError(ErrorKind.NOT_FOUND, _report(nearest, sent))


class Progress:
    """Knows which answers one worker has given. It belongs to the event loop.

    Equal requests get their answers in order, and then the last finished one again and again.
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._left: dict[object, deque[Recorded]] = {}
        self._sessions: dict[str, str] = {}  # This gives the recorded id for a live one.

    def take(self, request: Request) -> Recorded | None:
        if not (matches := self._recording.matches(request)):
            return self._recording.refusal(request.method)
        if (left := self._left.get(key := matches[0].number)) is None:
            left = self._left[key] = deque(matches)
        if not left:
            return next((each for each in reversed(matches) if each.is_finished), matches[-1])
        if not (request.session_id and request.name == "Generate"):
            return left.popleft()
        # Two dialogues may have an equal turn, and each must get the answer to its own history.
        known = self._sessions.pop(request.session_id, None)
        chosen = next((each for each in left if each.request.session_id == known), left[0])
        left.remove(chosen)
        self._sessions[request.session_id] = chosen.request.session_id
        if len(self._sessions) > limits.SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return chosen


def load(config: ServerConfig) -> Recording:
    assert config.replay is not None
    try:
        calls = file.read(os.path.expanduser(config.replay))
    except OSError as error:
        raise StartupError(f"--replay {config.replay!r}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"--replay: {error}") from None
    if not calls:
        raise StartupError(f"--replay: {config.replay} has no calls")
    if config.replay_speed and all(call.started_at is None for call in calls):
        raise StartupError(f"--replay-speed needs times, and {config.replay} has none")
    try:
        return Recording(calls, protocol_of(calls, config.protocol))
    except ValueError as error:
        raise StartupError(f"--protocol is {config.protocol}, but {error}") from None


def _are_comparable(recorded: Request, live: Request) -> bool:
    """vLLM's Generate and GenerateStream take the same message."""
    return recorded.method == live.method or (live.kind is not None and recorded.kind is live.kind)


def _report(nearest: Recorded, sent: differences.Fields) -> str:
    """The differences come first, since a status has little room and its end may be cut."""
    found = differences.differences(nearest.fields, sent)
    lines = [_cut(line, _LINE_CHARS) for line in itertools.islice(found, _MOST_DIFFERENCES)]
    if more := sum(1 for _ in found):
        lines.append(f"and {more} more fields")
    named = "".join(f", with the id {quote(each)}" for each in nearest.request.ids[:1])
    return "\n".join(
        [
            f"no recorded call matches. The nearest is call {nearest.number}{named}. It differs in",
            *(f"  {line}" for line in lines or ["the encoding of a value, such as 0 and -0"]),
            f"It asked for {_cut(differences.summary(nearest.fields), _SUMMARY_CHARS)}",
        ]
    )


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."
