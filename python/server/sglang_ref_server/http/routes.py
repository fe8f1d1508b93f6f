"""The table of every route."""

from . import information
from .route import Route, Served


def routes(served: Served) -> list[Route]:
    return [
        *information.routes(served),
    ]
