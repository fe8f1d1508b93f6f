"""A fixed number of tasks that share one supply of work."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


async def for_each(
    items: Iterator[_T], handle: Callable[[_T], Awaitable[None]], concurrency: int
) -> None:
    """Handle every item, drawing each only once a task is free. An exception cancels the rest."""

    async def work() -> None:
        for item in items:
            await handle(item)

    tasks = [asyncio.create_task(work()) for _ in range(concurrency)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
