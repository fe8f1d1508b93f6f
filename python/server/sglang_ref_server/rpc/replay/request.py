"""What a call asks for, apart from what changes from one run to the next."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError, Message

from sglang_scheduler._recording import ids, schemas, secrets
from sglang_scheduler._recording.endings import batch_size

from ...worker import checks, limits
from .. import field_sizes

# A field with one of these names is left out, wherever it is. `reason` is an Abort's.
_OF_ONE_RUN = frozenset(
    ("request_id", "request_ids", "rid", "session_id", "bootstrap_room", "timestamp", "reason")
)
# Each language's encoder spaces and escapes JSON in its own way.
_JSON_TEXT = frozenset(("json_schema", "json", "structural_tag", "custom_params"))
_ANY_ID = "<id>"


@dataclass(frozen=True, slots=True)
class Request:
    """The messages that a caller sent. Two calls match if their `key` is equal."""

    method: str
    kind: type[Message] | None
    """It is None if no stub can read the messages. They are then compared as bytes."""
    messages: tuple[bytes, ...]
    """These have no ids, and each value has one spelling."""
    ids: tuple[str, ...] = ()
    session_id: str = ""

    @property
    def key(self) -> tuple[str, tuple[bytes, ...]]:
        return self.method, self.messages

    @property
    def name(self) -> str:
        return schemas.split(self.method)[1]


def read_request(method: str, sent: Sequence[bytes], protocol: str, *, is_live: bool) -> Request:
    """Only a live request is held to the limits, since a recorded one has been served."""
    kind = types[0] if (types := schemas.message_types(method, protocol)) else None
    if kind and is_live:
        for data in sent:
            field_sizes.check(kind, data)
    # The recorder left out the credentials, so they cannot count.
    sent = [secrets.redacted_request(method, data) for data in sent]
    if kind:
        with contextlib.suppress(DecodeError, UnicodeDecodeError):
            parsed = [kind.FromString(data) for data in sent]
            session_id = "".join(map(_take_session_id, parsed))
            request_ids = [each for data in sent for each in ids.request_ids(method, data)]
            if is_live:
                longest = max(map(len, [*request_ids, session_id]))
                checks.count("an id", longest, limits.NAME_CHARS, "characters")
            messages = tuple(map(_comparable, parsed))
            return Request(method, kind, messages, tuple(filter(None, request_ids)), session_id)
    return Request(method, None, tuple(sent))


def _comparable(message: Any) -> bytes:
    if message.DESCRIPTOR.name == "HealthCheckRequest":
        return b""  # Early revisions want a prompt, and each caller makes up its own.
    # A batch's replies have ids that depend on whether it came with one id, a list or none.
    form = message.rid.WhichOneof("value") if batch_size(message) else None
    _normalise(message)
    if form == "one":
        message.rid.one = _ANY_ID
    elif form == "many":
        message.rid.many.items.append(_ANY_ID)
    data: bytes = message.SerializeToString(deterministic=True)
    return data


def _normalise(message: Message) -> None:
    for field, value in message.ListFields():
        if field.name in _OF_ONE_RUN:
            message.ClearField(field.name)
        elif isinstance(value, Message):
            _normalise(value)
        elif field.name in _JSON_TEXT and isinstance(value, str):
            # The order of a schema's properties is that of the output, so it counts.
            with contextlib.suppress(ValueError, RecursionError):
                setattr(message, field.name, json.dumps(json.loads(value)))


def _take_session_id(message: Any) -> str:
    """Return the session that a message names, and blank the ids within `session_params`."""
    session_id = getattr(message, "session_id", "")
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(turn := json.loads(getattr(message, "session_params", "")), dict):
            session_id = turn.get("id") or session_id
            # A member that is null, false or 0 means the same as one that is left out.
            given = {k: _ANY_ID if k in ("id", "rid") else v for k, v in turn.items() if v}
            message.session_params = json.dumps(given, sort_keys=True)
    return session_id if isinstance(session_id, str) else ""
