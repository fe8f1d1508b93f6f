"""What the admin routes' bodies and replies have in common."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ...front_end.ignored import IgnoredFields
from ...worker.errors import invalid, quote
from ..errors import ErrorShape, Malformed, nested
from ..fields import Fields
from ..route import Answer, Audience, Call, Json, Route

GET_OR_POST = ("GET", "POST")


def admin_route(
    path: str,
    handler: Callable[[Call], Awaitable[Answer]],
    error_shape: ErrorShape = nested,
    methods: tuple[str, ...] = ("POST",),
) -> Route:
    return Route(path, handler, methods, Audience.ADMINS, error_shape)


def succeeded(message: str, **more: Any) -> Json:
    return Json({"success": True, "message": message, **more})


def failed(_: int, message: str) -> dict[str, Any]:
    return {"success": False, "message": message}


def optional_body(call: Call) -> Fields:
    return call.body() if call.data else Fields({})


def choice(body: Fields, name: str, choices: Sequence[str]) -> str:
    """Read a field whose choices are part of its type in SGLang. The first is the default."""
    if (value := body.get(name, str, choices[0])) not in choices:
        raise invalid(name, f"{quote(value)} is not one of {', '.join(choices)}", Malformed)
    return value


def selector(body: Fields) -> str:
    return choice(body, "selector", ("all", "target", "draft"))


def note_hints(ignored: IgnoredFields, body: Fields, *names: str) -> None:
    for name in names:
        if body.values.get(name):
            ignored.note(name)
