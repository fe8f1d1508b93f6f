"""The table of these routes."""

from functools import partial

from ..route import Route, Served
from .generation import generate
from .pooling import pool

_METHODS = ("POST", "PUT")


def routes(served: Served) -> list[Route]:
    return [
        Route("/generate", partial(generate, served), _METHODS),
        Route("/encode", partial(pool, served), _METHODS),
        Route("/classify", partial(pool, served), _METHODS),
    ]
