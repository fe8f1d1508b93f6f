"""The routes that change a worker, which only `--enable-admin` serves."""

from ..route import Route, Served
from . import control, inspection, weights

__all__ = ["routes"]


def routes(served: Served) -> list[Route]:
    return [*control.routes(served), *weights.routes(served), *inspection.routes(served)]
