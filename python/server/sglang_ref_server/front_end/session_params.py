"""SGLang's `session_params`, which is the same JSON object in each of its protocols."""

from ..worker.errors import invalid, quote
from ..worker.generation.params import TurnParams

_TEXT, _FLAG = (str, "a string"), (bool, "true or false")
_MEMBERS: dict[str, tuple[type, str]] = {
    "id": _TEXT,
    "rid": _TEXT,
    "offset": (int, "a whole number"),
    "replace": _FLAG,
    "drop_previous_output": _FLAG,
    "share_history": _FLAG,
}


def turn_params(value: object, *, has_session_id: bool) -> TurnParams | None:
    """Return None if it names no session. `session_id` is a hint that SGLang allows only alone."""
    if value is None:
        return None
    if not isinstance(value, dict):
        raise invalid("session_params", "must be an object")
    if has_session_id:
        raise invalid("session_id, session_params", "only one of them may be set")
    for name, member in value.items():
        if name not in _MEMBERS:
            raise invalid("session_params", f"{quote(name)} is not one of {', '.join(_MEMBERS)}")
        kind, description = _MEMBERS[name]
        if member is not None and type(member) is not kind:
            raise invalid(f"session_params.{name}", f"must be {description}")
    if value.get("id") is None:
        if any(value.values()):
            raise invalid("session_params.id", "is required")
        return None
    return TurnParams(
        session_id=value["id"],
        parent_id=value.get("rid"),
        offset=value.get("offset") or 0,
        replaces=bool(value.get("replace")),
        drops_previous_output=bool(value.get("drop_previous_output")),
        shares_history=bool(value.get("share_history")),
    )
