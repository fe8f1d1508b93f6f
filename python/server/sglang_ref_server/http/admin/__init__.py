"""The routes that change a worker, which only `--enable-admin` serves."""

from ..route import Route, Served
from . import control, experts, inspection, weights

__all__ = ["routes"]


def routes(served: Served) -> list[Route]:
    modules = (control, weights, inspection, experts)
    return [route for module in modules for route in module.routes(served)]
