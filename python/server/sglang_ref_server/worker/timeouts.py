"""Waiting with a time limit.

Before Python 3.12, `asyncio.wait_for` swallows a cancellation that arrives together with its
result. The work of a caller who has left would then go on.
"""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(timeout_s: float | None, work: Awaitable[T]) -> T:
    """Raises `asyncio.TimeoutError`. The work is cancelled if it is not done when this ends."""
    future = asyncio.ensure_future(work)
    try:
        await asyncio.wait([future], timeout=timeout_s)
        if not future.done():
            raise asyncio.TimeoutError
        return future.result()
    finally:
        future.cancel()


async def is_set_within(timeout_s: float | None, event: asyncio.Event) -> bool:
    try:
        return await within(timeout_s, event.wait())
    except asyncio.TimeoutError:
        return False
