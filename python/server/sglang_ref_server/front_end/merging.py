"""Reads the replies of a batch's prompts as they come."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from ..worker.generation.framing import Reply

Replies = AsyncGenerator[Reply, None]
Arrival = tuple[int, Reply | Exception | None]


def merged(streams: Sequence[Replies]) -> AsyncGenerator[Arrival, None]:
    """Yield each stream's place with its replies, and last with its error, or else with None."""
    return _arrivals(0, streams[0]) if len(streams) == 1 else _interleaved(streams)


async def _arrivals(place: int, replies: Replies) -> AsyncGenerator[Arrival, None]:
    try:
        async with contextlib.aclosing(replies):
            async for reply in replies:
                yield place, reply
    except Exception as error:
        yield place, error
    else:
        yield place, None


async def _interleaved(streams: Sequence[Replies]) -> AsyncGenerator[Arrival, None]:
    # With one place in the queue, a slow reader holds back every stream, which parks its request.
    queue: asyncio.Queue[Arrival] = asyncio.Queue(1)

    async def forward(place: int, replies: Replies) -> None:
        async with contextlib.aclosing(_arrivals(place, replies)) as arrivals:
            async for arrival in arrivals:
                await queue.put(arrival)

    tasks: list[asyncio.Task[None]] = []
    try:
        for place, replies in enumerate(streams):
            tasks.append(asyncio.create_task(forward(place, replies)))
            await asyncio.sleep(0)  # Other calls get a turn between the checks of two prompts.
        unfinished = len(tasks)
        while unfinished:
            yield (arrival := await queue.get())
            unfinished -= not isinstance(arrival[1], Reply)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
