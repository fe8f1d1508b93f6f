"""Puts a call that a route refuses into the journal."""

import contextlib
from collections.abc import AsyncIterator
from typing import NoReturn

from ...worker.context import Operation, Prompt
from ...worker.errors import CallError
from ...worker.generation.framing import StreamFormat
from ..call_info import call_info
from ..route import Call, Served


@contextlib.asynccontextmanager
async def journaled(served: Served, call: Call, operation: Operation) -> AsyncIterator[None]:
    """A refusal in the block goes through the worker, which raises it again."""
    rid = call.body().values.get("rid")
    try:
        yield
    except CallError as error:
        refusal = error
    else:
        return

    def translate() -> NoReturn:
        raise refusal

    info = call_info(operation, rid if isinstance(rid, str) else "", call, Prompt())
    with contextlib.suppress(CallError):
        await anext(served.worker.generate(call, info, translate, StreamFormat()))
    raise refusal
