"""The routes that change a worker and yet need no `--enable-admin`."""

from functools import partial

from ..worker.errors import invalid
from ..worker.worker import Worker
from .errors import Malformed
from .fields import Fields
from .route import Answer, Audience, Call, Route, Served, Text


def routes(served: Served) -> list[Route]:
    worker = served.worker
    return [
        Route("/flush_cache", partial(_flush_cache, worker), ("GET", "POST"), Audience.OPERATORS),
        Route("/abort_request", partial(_abort, worker), audience=Audience.OPERATORS),
    ]


async def _flush_cache(worker: Worker, call: Call) -> Answer:
    timeout_s = Fields(call.query).get("timeout", float, 0.0)
    if timeout_s < 0:
        raise invalid("timeout", "must not be negative", Malformed)
    if await worker.flush_cache(timeout_s):
        return Text("Cache flushed.\n")  # Callers look for these words.
    return Text("Flush cache failed, since requests are running or waiting.\n", 400)


async def _abort(worker: Worker, call: Call) -> Answer:
    """As in SGLang, an id that no request has is no error."""
    body = call.body()
    body.refuse("finished_reason", "abort_message")
    request_id = body.get("rid", str, "")
    if body.get("abort_all", bool, False):
        worker.abort_all()
        await worker.settled_load()
    elif request_id:
        await worker.abort(request_id)
    return Text()
