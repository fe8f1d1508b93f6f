"""Bounds how many requests may be at one stage of their work, and so the memory that they keep."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator


class Turns:
    """Grants `total` turns at a time, and at most `each` of them under one key.

    It belongs to the event loop. Those who wait under a busy key keep no other key waiting.
    """

    def __init__(self, total: int, each: int) -> None:
        self._all, self._each = asyncio.Semaphore(total), each
        self._by_key: weakref.WeakValueDictionary[str, asyncio.Semaphore]
        self._by_key = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def take(self, key: str) -> AsyncIterator[None]:
        async with self._by_key.setdefault(key, asyncio.Semaphore(self._each)), self._all:
            yield
