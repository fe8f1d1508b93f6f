"""Attaches the tier on disk to a worker, and detaches it."""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from functools import partial

from ...engine.cache.backlog import Backlog
from ...engine.events import Update
from .. import executors
from ..calls import OpenCall
from ..control.weights import WeightUpdater
from ..deployment import Deployment
from ..engine_client import EngineClient
from ..errors import CallError, ErrorKind
from ..generation.pending import PendingRequest
from .loading import Loader
from .saving import Saver
from .settings import DiskSettings, open_folder
from .store import PageStore


@dataclass(slots=True)
class _Attachment:
    extra_config: str | None
    saver: Saver
    loader: Loader


class DiskTier:
    """The prefix cache's tier on disk, which may be attached or not. It belongs to the event loop.

    While it is not, requests go straight to the engine, and the engine keeps no backlog.
    """

    def __init__(
        self, engine: EngineClient, deployment: Deployment, weights: WeightUpdater
    ) -> None:
        self._engine, self._deployment, self._weights = engine, deployment, weights
        self._attached: _Attachment | None = None
        self._changing = asyncio.Lock()
        config = deployment.config
        self._flags = DiskSettings(
            extra_config=config.hicache_storage_backend_extra_config,
            writes_through=config.hicache_write_policy == "write_through",
        )

    @property
    def is_attached(self) -> bool:
        return self._attached is not None

    @property
    def settings(self) -> DiskSettings:
        """The settings in force, or those that an attachment starts from."""
        if (attached := self._attached) is None:
            return replace(self._flags, extra_config=None)
        writes_through = attached.saver.writes_through
        return DiskSettings(extra_config=attached.extra_config, writes_through=writes_through)

    def run(self, call: OpenCall, pending: PendingRequest) -> AsyncGenerator[Update, None]:
        """Run a request on the engine, with whatever pages the disk has for it."""
        return (self._attached.loader if self._attached else self._engine).run(call, pending)

    async def follow_flags(self) -> None:
        """Attach or detach as the command line says. The files stay."""
        wanted = self._flags if self._deployment.config.hicache_storage_backend else None
        async with self._changing:
            if self._attached and self.settings != wanted:
                await self.close()
            if wanted and not self._attached:
                self._require_support()
                await self._attach(wanted, "--hicache-storage-backend-extra-config")

    async def attach(self, settings: DiskSettings, field: str) -> None:
        """If it is attached already, only the write policy may change. `field` has the config."""
        async with self._changing:
            self._require_support()
            self._require_idle()
            if (attached := self._attached) is None:
                await self._engine.unless_stopping(partial(self._attach, settings, field))
            elif settings.extra_config in (None, attached.extra_config):
                attached.saver.writes_through = settings.writes_through
                attached.saver.changed.set()
            else:
                problem = f"{field}: the storage is attached with another one; detach it first"
                raise CallError(ErrorKind.WRONG_STATE, problem)

    async def detach(self) -> None:
        async with self._changing:
            self._require_support()
            self._require_idle()
            await self.close()

    async def clear(self) -> None:
        """Delete every page in the folder, also those of other models and servers."""
        self._require_support()
        if self._attached:
            try:
                await self._engine.unless_stopping(self._attached.saver.clear)
            except OSError as error:
                raise CallError(ErrorKind.WRONG_STATE, f"the folder fails: {error}") from None

    async def save(self) -> None:
        """Write the cached pages that have no file yet, within a time limit."""
        if self._attached:
            await self._attached.saver.save_all()

    async def close(self) -> None:
        """Save the cached pages and detach, whatever requests are open."""
        if self._attached:
            await self.save()
            self._drop()

    async def _attach(self, settings: DiskSettings, field: str) -> None:
        engine, deployment = self._engine, self._deployment
        folder = await executors.run_apart(
            partial(open_folder, deployment, settings.extra_config, field)
        )
        store, read_pages = PageStore(folder, deployment.capacity), engine.core.read_pages
        try:
            backlog = await engine.call(lambda scheduler: Backlog(scheduler.kv, read_pages, store))
            saver = Saver(engine, deployment, self._weights, store, backlog)
            loader = Loader(engine, deployment.capacity, store, backlog)
            self._attached = _Attachment(settings.extra_config, saver, loader)
            await saver.identify()
        except BaseException:
            self._drop()
            raise
        saver.writes_through, engine.on_cache_change = settings.writes_through, saver.changed.set
        saver.changed.set()

    def _drop(self) -> None:
        if self._attached:
            self._attached.saver.close()
        self._attached = self._engine.on_cache_change = None
        self._engine.core.post(lambda scheduler: scheduler.kv.tree.unwatch())

    def _require_support(self) -> None:
        deployment, problem = self._deployment, None
        if not deployment.allowed_paths:
            problem = "needs an --allowed-path"
        elif deployment.config.disable_radix_cache:
            problem = "cannot work with --disable-radix-cache"
        elif deployment.config.disaggregation_mode == "decode":
            # Its pages would be named by its own kernels, although a peer's computed the prompts.
            problem = "cannot work with --disaggregation-mode decode; give it to the prefill worker"
        elif deployment.capacity.whole_prompts:
            problem = "needs a model that keeps KV of prompts for reuse"
        elif not deployment.capacity.abilities.resumes_at_pages:
            problem = "cannot work with a model that has recurrent state, which pages do not hold"
        if problem:
            raise CallError(ErrorKind.WRONG_STATE, f"the cache on disk {problem}")

    def _require_idle(self) -> None:
        if count := self._engine.open_requests:
            raise CallError(
                ErrorKind.WRONG_STATE, f"the server is not idle: {count} requests are open"
            )
