"""Starting, stopping and dumping the record of how many tokens each expert gets."""

import logging
import tempfile
import time
from functools import cached_property
from pathlib import Path

from ...backend import ExpertRecord
from ..deployment import Deployment
from ..engine_client import EngineClient
from ..errors import ErrorKind, Infeasible
from ..executors import run_apart

_log = logging.getLogger(__name__)


class ExpertRecording:
    """Calls the record between two steps, from the event loop. No caller names a path."""

    def __init__(self, engine: EngineClient, deployment: Deployment) -> None:
        self._engine, self._deployment = engine, deployment

    async def start(self) -> None:
        record = self._record()
        await self._engine.call(lambda _: record.start())

    async def stop(self) -> None:
        record = self._record()
        await self._engine.call(lambda _: record.stop())

    async def reset(self) -> None:
        """Leave the record empty and stopped, if there is one."""
        if record := self._deployment.capabilities.expert_record:
            await self._engine.call(lambda _: record.stop())
            await self._engine.call(lambda _: record.take())

    async def dump(self) -> Path:
        record = self._record()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)  # If this fails, the record stays.
            write = await self._engine.call(lambda _: record.take())
            path = self._folder / f"expert_distribution_recorder_{time.time()}.pt"
            await run_apart(lambda: write(path))
        except OSError as error:
            problem = f"cannot write to --expert-distribution-recorder-dir: {error}"
            raise Infeasible(ErrorKind.WRONG_STATE, problem) from None
        _log.info("wrote the expert distribution to %s", path)
        return path

    def _record(self) -> ExpertRecord:
        if (record := self._deployment.capabilities.expert_record) is None:
            problem = "the server was started without --expert-distribution-recorder-mode"
            raise Infeasible(ErrorKind.WRONG_STATE, problem)
        return record

    @cached_property
    def _folder(self) -> Path:
        name = self._deployment.config.expert_distribution_recorder_dir
        folder = Path(name or tempfile.mkdtemp(prefix="sglang-ref-server-experts-"))
        return folder.expanduser().absolute()
