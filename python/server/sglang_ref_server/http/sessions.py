"""/open_session and /close_session. A turn is a request to /generate."""

from functools import partial

from ..worker.sessions.sessions import Sessions
from .route import Answer, Call, Json, Route, Served, Text

_METHODS = ("GET", "POST")


def routes(served: Served) -> list[Route]:
    sessions = served.worker.sessions
    return [
        Route("/open_session", partial(_open, sessions), _METHODS),
        Route("/close_session", partial(_close, sessions), _METHODS),
    ]


async def _open(sessions: Sessions, call: Call) -> Answer:
    body = call.body()
    body.need("capacity_of_str_len", int)  # SGLang requires it too, and never reads it.
    session_id = sessions.open(
        body.get("session_id", str, None),
        is_streaming=body.get("streaming", bool, False),
        timeout_s=body.get("timeout", float, None),
    )
    return Json(session_id)


async def _close(sessions: Sessions, call: Call) -> Answer:
    sessions.close(call.body().need("session_id", str))
    return Text()
