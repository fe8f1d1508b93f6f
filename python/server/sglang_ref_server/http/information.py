"""Health, and what the worker says of itself."""

from functools import partial

from .route import Answer, Audience, Call, Route, Served, Text


def routes(served: Served) -> list[Route]:
    return [Route("/health", partial(_health, served), ("GET",), Audience.ANYONE)]


async def _health(served: Served, _: Call) -> Answer:
    reason = await served.worker.unhealthy_reason()
    return Text() if reason is None else Text(reason, 503)
