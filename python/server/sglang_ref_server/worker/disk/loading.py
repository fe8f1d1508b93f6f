"""Reads a prompt's pages from the disk before its request joins the queue."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from ...engine.cache.backlog import Backlog
from ...engine.events import Started, Update
from ...engine.request import PromptKv, Request
from ...engine.runner import Capacity
from .. import executors, limits
from ..calls import OpenCall
from ..disaggregation.budget import Budget, Share
from ..engine_client import EngineClient
from ..generation.pending import PendingRequest
from ..timeouts import within
from .store import PageStore

T = TypeVar("T")


class Loader:
    """Gives requests the KV that the disk has and the pool lacks. It belongs to the event loop.

    That KV counts against a budget until its prompt is computed. A request whose pages do not come
    in time goes on without them, and others pass the disk by until it answers again.
    """

    def __init__(
        self, engine: EngineClient, capacity: Capacity, store: PageStore, backlog: Backlog
    ) -> None:
        self._engine, self._store, self._backlog = engine, store, backlog
        self._page_size = capacity.page_size
        most_pages = max(limits.DISK_LOADED_BYTES // store.page_bytes, 1)
        self._most_pages = min(most_pages, capacity.page_count)
        self._budget = Budget(self._most_pages * capacity.page_size)
        self._pool = executors.Pool(2, "disk read")
        self._overdue: set[asyncio.Future[None]] = set()

    async def run(self, call: OpenCall, pending: PendingRequest) -> AsyncGenerator[Update, None]:
        share = Share(self._budget)

        async def load(request: Request) -> Request:
            with contextlib.suppress(asyncio.TimeoutError, MemoryError):
                if kv := await self._load(request, share):
                    return replace(request, imported_kv=kv)
            share.end()
            return request

        def free_copy(started: Started) -> None:
            if started.request.imported_kv is not None:
                started.request.imported_kv.data = b""
            share.end()
            if pending.on_started:
                pending.on_started(started)

        loading = replace(pending.add_step(load), on_started=free_copy)
        try:
            async with contextlib.aclosing(self._engine.run(call, loading)) as updates:
                async for update in updates:
                    yield update
        finally:
            share.end()

    async def _load(self, request: Request, share: Share) -> PromptKv | None:
        epoch, size = self._engine.load.weights_epoch, self._page_size
        origin = self._store.origins.get(epoch)
        if origin is None or self._overdue or request.reusable_prompt < size:
            return None
        names, found = await self._on_disk(partial(self._store.find, origin, request))
        if not any(found):  # Waiting for the engine's answer would cost the request a step.
            self._engine.core.call(lambda _: self._backlog.compare(request, found))
            return None
        first = await self._engine.call(lambda _: self._backlog.compare(request, found))
        count = min(sum(itertools.takewhile(bool, found[first:])), self._most_pages)
        if not count:
            return None
        await within(limits.DISK_READ_SECONDS, share.take(count * size))
        data = await self._on_disk(partial(self._store.read, names[first : first + count]))
        return PromptKv(data, None, epoch, start=first * size) if data else None

    async def _on_disk(self, function: Callable[[], T]) -> T:
        work = executors.Work(self._pool, function)
        try:
            return await within(limits.DISK_READ_SECONDS, work.result())
        except asyncio.TimeoutError:
            self._overdue.add(work.ended)
            work.ended.add_done_callback(self._overdue.discard)
            raise
