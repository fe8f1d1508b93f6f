"""Threads for what would stall the event loop or the engine. Each kind of work has its own."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .timeouts import within

T = TypeVar("T")


class Executors:
    """The thread pools that a process's workers share. A pool starts its threads when needed."""

    def __init__(self) -> None:
        self.grammars = ThreadPoolExecutor(4, "grammar")
        self.downloads = ThreadPoolExecutor(8, "download")
        self.text = ThreadPoolExecutor(2, "tokenize")
        self.weights = ThreadPoolExecutor(2, "weights")
        self.model = ThreadPoolExecutor(1, "preprocess")  # torch spreads each job over the cores.


async def run(threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    """Cancelling the call withdraws work that has not begun."""
    return await asyncio.wrap_future(threads.submit(work))


async def run_within(threads: ThreadPoolExecutor, work: Callable[[], T], timeout_s: float) -> T:
    """The time counts from when a thread takes the work. That thread cannot be stopped."""
    began: Future[None] = Future()

    def announced() -> T:
        if began.set_running_or_notify_cancel():
            began.set_result(None)
        return work()

    result = asyncio.wrap_future(threads.submit(announced))
    try:
        await asyncio.wrap_future(began)
        return await within(timeout_s, result)
    finally:
        result.cancel()


async def run_apart(work: Callable[[], T]) -> T:
    """Run work that waits on another program, on a thread that lets the process exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def attempt() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return await asyncio.wrap_future(future)
