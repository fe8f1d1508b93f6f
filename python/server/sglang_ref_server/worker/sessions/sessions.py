"""The open sessions of a worker, and the limits on what they keep."""

import uuid
from collections.abc import Collection
from functools import partial

from .. import checks, limits
from ..deployment import Deployment
from ..errors import CallError, ErrorKind, invalid, quote
from .history import Turn
from .session import Session, refusal


class Sessions:
    """Opens, finds and closes sessions, and keeps their total size, on the event loop."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._open: dict[str, Session] = {}
        self._size_bytes = 0

    def open(
        self, session_id: str | None, *, is_streaming: bool = False, timeout_s: float | None = None
    ) -> str:
        """Return the id, which is made up if none is given."""
        if self._deployment.config.is_disaggregated:
            raise invalid("session", "a prefill or a decode worker sees only half of a dialogue")
        name = uuid.uuid4().hex if session_id is None else checks.name("session_id", session_id)
        if timeout_s is None:
            timeout_s = limits.SESSION_DEFAULT_IDLE_SECONDS
        checks.number("timeout", timeout_s, 0, limits.SESSION_IDLE_SECONDS)
        if name in self._open:
            raise CallError(ErrorKind.ALREADY_EXISTS, f"session_id: {quote(name)} is still open")
        if len(self._open) >= limits.SESSIONS:
            problem = f"{limits.SESSIONS} sessions are open, which is the limit"
            raise CallError(ErrorKind.EXHAUSTED, f"session: {problem}")
        self._open[name] = Session(name, is_streaming, timeout_s, partial(self.close, name))
        return name

    def close(self, session_id: str) -> None:
        """An unknown id is no error, since the session may have timed out."""
        if session := self._open.pop(session_id, None):
            session.close()
            self.recount(session)

    def close_all(self) -> None:
        for session_id in list(self._open):
            self.close(session_id)

    def find(self, session_id: str) -> Session:
        if (session := self._open.get(session_id)) is None:
            raise refusal("id", f"session {quote(session_id)} does not exist")
        return session

    def check_room(
        self, session: Session, turn: Turn, samples: int, replaced: Collection[Turn]
    ) -> None:
        """The output is not known yet. It is always kept, and counts against the next turn."""
        turns = session.turn_count + samples - len(replaced)
        checks.count("session_params.id", turns, limits.SESSION_TURNS, "turns with this one")
        growth = turn.size_bytes - sum(each.size_bytes for each in replaced)
        size = session.counted_bytes + growth
        checks.count("session_params.id", size, limits.SESSION_BYTES, "bytes with this turn")
        if self._size_bytes + growth > limits.ALL_SESSIONS_BYTES:
            problem = (
                f"the open sessions would pass their limit of {limits.ALL_SESSIONS_BYTES} bytes"
            )
            raise CallError(ErrorKind.EXHAUSTED, f"session_params.id: {problem}")

    def recount(self, session: Session) -> None:
        """Call this after each change to a session's turns."""
        size = session.size_bytes
        self._size_bytes += size - session.counted_bytes
        session.counted_bytes = size
