"""The table of these routes."""

from functools import partial

from ..route import Route, Served
from .generation import generate

_METHODS = ("POST", "PUT")


def routes(served: Served) -> list[Route]:
    return [Route("/generate", partial(generate, served), _METHODS)]
