"""Threads for what would stall the event loop or the engine. Each kind has its own."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

GRAMMARS = ThreadPoolExecutor(4, "grammar")
DOWNLOADS = ThreadPoolExecutor(8, "download")
TEXT = ThreadPoolExecutor(2, "tokenize")
MODEL = ThreadPoolExecutor(1, "preprocess")  # torch spreads each job over the cores itself.


async def run(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Cancelling it withdraws work that has not begun."""
    return await asyncio.wrap_future(threads.submit(work))
