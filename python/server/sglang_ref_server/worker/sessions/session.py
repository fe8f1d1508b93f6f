"""One open dialogue, and the rules by which a request continues it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from ..calls import OpenCall
from ..errors import CallError, invalid, quote
from ..generation.params import TurnParams
from .history import History, Turn, TurnTree


@dataclass(slots=True, eq=False)
class RunningTurn:
    """A turn whose prompt is settled, and whose output is not. Its prompt counts as stored."""

    turn: Turn
    call: OpenCall
    samples_left: int
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Session:
    """A dialogue's finished and running turns, and its idle timer. It belongs to the event loop.

    The parent of each running turn is in the tree. The timer runs only while no call is open.
    """

    def __init__(
        self, session_id: str, is_streaming: bool, timeout_s: float, expire: Callable[[], object]
    ) -> None:
        self.session_id, self.is_streaming = session_id, is_streaming
        self.turns = TurnTree()
        self.running: set[RunningTurn] = set()
        self.is_closed = False
        self.counted_bytes = 0  # The worker's total includes this much for the session.
        self._last_read: dict[Turn, History] = {}  # It has at most one, and only during calls.
        self._timeout_s, self._expire, self._calls = timeout_s, expire, 0
        self._timer = asyncio.get_running_loop().call_later(timeout_s, expire)

    @property
    def size_bytes(self) -> int:
        return self.turns.size_bytes + sum(each.turn.size_bytes for each in self.running)

    @property
    def turn_count(self) -> int:
        return len(self.turns) + sum(each.samples_left for each in self.running)

    def begin_call(self) -> None:
        self._calls += 1
        self._timer.cancel()

    def end_call(self) -> None:
        self._calls -= 1
        if self._calls:
            return
        self._last_read.clear()
        if not self.is_closed:
            self._timer = asyncio.get_running_loop().call_later(self._timeout_s, self._expire)

    def close(self) -> None:
        """The running turns go on for their callers, but are not kept."""
        self.is_closed, self.turns = True, TurnTree()
        self.running.clear()
        self._timer.cancel()

    def is_fork(self, given: TurnParams) -> bool:
        """A fork reads a streaming session's history, and does not become a part of it."""
        return self.is_streaming and given.offset < 0

    def find_running(self, request_id: str | None) -> RunningTurn | None:
        return next((each for each in self.running if each.turn.request_id == request_id), None)

    def check(self, given: TurnParams) -> None:
        """Refuse what this kind of session never takes."""
        if not self.is_streaming:
            if given.shares_history:
                raise refusal("share_history", "only a streaming session takes it")
            return
        for name, is_given in (
            ("replace", given.replaces),
            ("drop_previous_output", given.drops_previous_output),
            ("offset", given.offset > 0),
        ):
            if is_given:
                problem = "a streaming session can only grow, or be forked by a negative offset"
                raise refusal(name, problem)

    def continuation(self, given: TurnParams) -> tuple[Turn | None, int]:
        """Return the turn that a request continues, and how many of its tokens are kept."""
        if self.is_closed:
            raise refusal("id", f"session {quote(self.session_id)} was closed")
        if self.is_fork(given):
            return self._fork_point(given)
        if self.is_streaming:
            if self.running:
                raise refusal("id", "a streaming session runs one turn at a time")
            parent = self.turns.latest
            if given.parent_id is not None and self._parent(given.parent_id) is not parent:
                raise refusal("rid", "a streaming session continues only its latest turn")
        else:
            parent = None if given.parent_id is None else self._parent(given.parent_id)
        if parent is None:
            return None, 0
        length = parent.prompt_end if given.drops_previous_output else parent.end
        return parent, len(range(length)[: given.offset or None])

    def history(self, turn: Turn | None) -> History:
        """A batch may continue one turn a thousand times, so its prompts share one reading."""
        if turn is None:
            return (), ()
        if turn not in self._last_read:
            self._last_read = {turn: turn.history()}
        return self._last_read[turn]

    def replace_after(self, parent: Turn | None) -> list[OpenCall]:
        """Forget all that continues a turn, and return the calls of those turns that still run."""
        self.turns.drop_descendants(parent)
        parents = {each: each.turn.parent for each in self.running}
        dropped = [each for each, own in parents.items() if own is parent or own not in self.turns]
        self.running.difference_update(dropped)
        return [each.call for each in dropped]

    def _fork_point(self, given: TurnParams) -> tuple[Turn, int]:
        parent = self.turns.latest if given.parent_id is None else self._parent(given.parent_id)
        if parent is None:
            raise refusal("offset", "the session has no finished turn to fork")
        if (kept := parent.end + given.offset) < parent.prompt_end:
            length = parent.end - parent.prompt_end
            raise refusal("offset", f"a fork drops at most the turn's {length} tokens of output")
        return parent, kept

    def _parent(self, request_id: str) -> Turn:
        if self.find_running(request_id):
            raise refusal("rid", f"turn {quote(request_id)} has not finished")
        if (turn := self.turns.find(request_id)) is None:
            raise refusal("rid", f"the session has no turn {quote(request_id)}")
        return turn


def refusal(name: str, problem: str) -> CallError:
    return invalid(f"session_params.{name}", problem)
