"""Threads for what would stall the event loop or the engine. Each kind of work has its own.

Work ends with its caller: if it has not begun it is withdrawn, and otherwise it stops at its next
`stop_if_cancelled`. No thread here holds up the process's exit.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from ..backend import LONG_TEXT_CHARS
from ..cancellation import Cancellation
from .turns import Turns

T = TypeVar("T")

_DOWNLOADS = 32


class Pool:
    """Runs work in order of arrival, on at most `size` threads, which end when none is left.

    Any thread may call it.
    """

    def __init__(self, size: int, name: str) -> None:
        self._spare_threads, self._name = size, name
        self._waiting: dict[Callable[[], None], None] = {}  # This is a queue that can be left.
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._spare_threads:
                try:
                    threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                except RuntimeError as error:  # There is no room for a stack.
                    raise MemoryError(str(error)) from None
                self._spare_threads -= 1
            self._waiting[work] = None

    def withdraw(self, work: Callable[[], None]) -> bool:
        """Return whether the work had not begun, and now never will."""
        with self._lock:
            return self._waiting.pop(work, True) is None

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._spare_threads += 1
                    return
                del self._waiting[work := next(iter(self._waiting))]
            work()


class Executors:
    """The pools that a process's workers share. Large inputs have pools of their own.

    An image keeps its turns until it has become vectors, which bounds the pixels in memory.
    """

    def __init__(self) -> None:
        self.downloads = Pool(_DOWNLOADS, "download")
        self.download_turns = Turns(_DOWNLOADS, each=8)  # The key is the site.
        self.images = {
            "light": Pool(2, "light image"),
            "medium": Pool(1, "medium image"),
            "heavy": Pool(1, "heavy image"),
        }
        self.image_turns = {effort: asyncio.Semaphore(2) for effort in self.images}
        self.vision = Pool(1, "vision")  # torch spreads each tile over the cores.
        self._short_text, self._long_text = Pool(2, "tokenize"), Pool(1, "long text")
        self.scripts = Pool(2, "script")
        self.patterns = Pool(1, "pattern")
        self.journal = Pool(2, "journal")
        self.archives = Pool(1, "archive")
        self.corpora = Pool(1, "corpus")
        self.weights = Pool(2, "weights")

    def for_text(self, length: int) -> Pool:
        return self._long_text if length > LONG_TEXT_CHARS else self._short_text


class Work(Generic[T]):
    """A function that has been handed to a pool. It belongs to the event loop.

    `ended` is done once no thread has the function any more, which may be after its caller has
    left. If the function then still returns a value, `discard` gets it, on a thread of its own.
    """

    def __init__(
        self, pool: Pool, function: Callable[[], T], discard: Callable[[T], object] | None = None
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._pool, self._discard, self._cancellation = pool, discard, Cancellation()
        # Each list is emptied when its item is taken, since the items may be large.
        self._function = [function]
        self._value: list[T] = []
        self._error: list[BaseException] = []
        pool.submit(self._run)

    async def result(self) -> T:
        """Await this once. Cancelling the wait cancels the work."""
        try:
            await asyncio.shield(self.ended)
        except BaseException:
            self.cancel()
            raise
        if self._error:
            raise self._error.pop()
        return self._value.pop()

    def cancel(self) -> None:
        self._cancellation.cancel()
        if self._pool.withdraw(self._run) or self.ended.done():
            self._end()

    def _run(self) -> None:
        try:
            self._value.append(self._cancellation.run(self._function.pop()))
        except BaseException as error:
            self._error.append(error)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._end)

    def _end(self) -> None:
        if self._cancellation.is_cancelled:
            if self._value and self._discard:
                start_apart(partial(self._discard, self._value.pop()))
            for items in (self._function, self._value, self._error):
                items.clear()
        if not self.ended.done():
            self.ended.set_result(None)


async def run(pool: Pool, work: Callable[[], T]) -> T:
    """Cancelling the call cancels the work, and does not wait for it."""
    return await Work(pool, work).result()


async def run_to_end(pool: Pool, work: Callable[[], T]) -> T:
    """Cancelling the call cancels the work, and waits until it has stopped.

    So a lock around the call covers all of the work.
    """
    started = Work(pool, work)
    try:
        return await started.result()
    finally:
        while not started.ended.done():  # A cancellation is on its way out already.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.shield(started.ended)


async def run_apart(work: Callable[[], T], discard: Callable[[T], object] | None = None) -> T:
    """Run work that waits on another program, on a thread of its own."""
    return await Work(Pool(1, "apart"), work, discard).result()


def start_apart(work: Callable[[], object]) -> None:
    """Start work that nobody waits for, such as closing a connection."""
    threading.Thread(target=work, name="apart", daemon=True).start()
