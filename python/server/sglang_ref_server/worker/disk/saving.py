"""Moves cached pages from the engine to the disk, in the background."""

import asyncio
import contextlib
import hashlib
import logging
from functools import partial

from ...engine.cache.backlog import Backlog
from .. import executors, limits
from ..control.weights import WeightUpdater
from ..deployment import Deployment
from ..engine_client import EngineClient
from ..errors import CallError
from ..timeouts import within
from .store import PageStore

_log = logging.getLogger(__name__)
_BATCH_BYTES = 32 << 20  # The engine copies this much between two steps.


class Saver:
    """Works off the backlog whenever the prefix cache changes. It belongs to the event loop.

    New weights are hashed first, a tensor at a time, so that no weight update waits for it. Until
    then the store neither takes nor finds pages.
    """

    def __init__(
        self,
        engine: EngineClient,
        deployment: Deployment,
        weights: WeightUpdater,
        store: PageStore,
        backlog: Backlog,
    ) -> None:
        self._engine, self._deployment, self._weights = engine, deployment, weights
        self._store, self._backlog = store, backlog
        self.writes_through = True
        self.changed = asyncio.Event()
        self._lock = asyncio.Lock()
        self._pool = executors.Pool(1, "disk write")
        self._task = asyncio.create_task(self._keep_up())

    def close(self) -> None:
        self._task.cancel()

    async def identify(self) -> None:
        """Work out what the present weights' pages are called. Raises `CallError`."""
        async with self._lock:
            while (epoch := self._engine.load.weights_epoch) not in self._store.origins:
                if origin := await self._hash_origin(epoch):
                    self._store.origins = {epoch: origin}

    async def save_all(self) -> None:
        """Save what is about to be lost, for as long as the limit allows."""
        try:
            with contextlib.suppress(CallError):  # The engine or its weights are gone.
                await within(limits.DISK_SAVE_SECONDS, self._save_backlog())
        except asyncio.TimeoutError:
            _log.warning("some cached pages were not saved in %d s", limits.DISK_SAVE_SECONDS)

    async def clear(self) -> None:
        async with self._lock:
            await self._engine.call(lambda _: self._backlog.cleared())
            await executors.run(self._pool, self._store.clear)

    async def _keep_up(self) -> None:
        while await self.changed.wait():
            self.changed.clear()
            try:
                await self.identify()
                await (self._save_backlog() if self.writes_through else self._write())
            except CallError:
                pass  # The weights are released, or the engine stops. The next change tries again.
            except Exception:
                _log.exception("cached pages could not be saved")

    async def _save_backlog(self) -> None:
        batch = max(_BATCH_BYTES // self._store.page_bytes, 1)
        while True:
            left = await self._engine.call(lambda _: self._backlog.save(batch))
            await self._write()
            if not left:
                return
            await self.identify()

    async def _write(self) -> None:
        if self._store.has_pending:
            async with self._lock:
                await executors.run(self._pool, self._store.write_pending)

    async def _hash_origin(self, epoch: int) -> bytes | None:
        """Return None if the weights were replaced meanwhile."""
        deployment, weights = self._deployment, self._deployment.capabilities.weights
        digest = hashlib.sha256(deployment.kv_origin)
        if weights and not weights.keeps_tensors:
            digest.update((await self._weights.checksum()).encode())
            if self._engine.load.weights_epoch != epoch:
                return None
        for name in sorted(weights.shapes if weights else ()):
            tensor = await self._weights.read(name)
            if self._engine.load.weights_epoch != epoch:
                return None
            digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
            await executors.run(self._pool, partial(digest.update, tensor.data))
        return digest.digest()
