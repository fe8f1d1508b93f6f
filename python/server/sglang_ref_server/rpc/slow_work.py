"""Threads for what would stall the event loop or the engine. Each kind has its own."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

GRAMMARS = ThreadPoolExecutor(4, "grammar")
DOWNLOADS = ThreadPoolExecutor(8, "download")
TEXT = ThreadPoolExecutor(2, "tokenize")
WEIGHTS = ThreadPoolExecutor(2, "weights")
MODEL = ThreadPoolExecutor(1, "preprocess")  # torch spreads each job over the cores itself.


async def run(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Cancelling it withdraws work that has not begun."""
    return await asyncio.wrap_future(threads.submit(work))


async def run_apart(work: Callable[[], T]) -> T:
    """For work that waits on another program: the process can exit without it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def attempt() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return await asyncio.wrap_future(future)
