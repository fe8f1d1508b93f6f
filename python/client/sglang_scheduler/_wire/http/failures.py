"""An HTTP server's refusal, as the status that a gRPC server would have sent."""

import json

from grpc import StatusCode

from sglang_scheduler._wire.status import code_of_http_status
from sglang_scheduler.errors import ServerError

_NO_ANSWER = "no answer from "
_SHOWN_CHARS = 2000  # A proxy may answer with a whole page.


def no_answer(address: str, cause: str) -> tuple[StatusCode, str]:
    return StatusCode.UNAVAILABLE, f"{_NO_ANSWER}{address}: {cause}"


def was_answered(error: ServerError) -> bool:
    """Tell a server that says that it is unavailable from one that was not reached."""
    return not error.message.startswith(_NO_ANSWER)


def read_failure(http_status: int, body: bytes) -> tuple[StatusCode, str]:
    text = body.decode(errors="replace").strip()
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if 300 <= http_status < 400:  # The key would go along, to wherever it leads.
        return StatusCode.FAILED_PRECONDITION, f"HTTP {http_status}: redirects are not followed"
    message = message_in(value)
    # A route that exists says in its own words what it did not find.
    if http_status == 404 and (message is None or "detail" in value):
        return StatusCode.UNIMPLEMENTED, "HTTP 404: the server has no such route"
    if message is None:
        message = text[:_SHOWN_CHARS] or f"HTTP {http_status}"
    return code_of_http_status(str(http_status)), message


def message_in(value: object) -> str | None:
    """Find the words in any of SGLang's shapes of error."""
    if not isinstance(value, dict):
        return None
    inner = value["error"] if isinstance(value.get("error"), dict) else value
    said = (inner.get(key) for key in ("message", "error", "error_message", "detail"))
    return next((each for each in said if each and isinstance(each, str)), None)
