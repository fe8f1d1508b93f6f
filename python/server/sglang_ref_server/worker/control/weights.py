"""Replacing, naming and reading the model's weights."""

import itertools
import math
import re
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from ...backend import InputError, RawTensor, StagedWeights, Weights
from ...cancellation import stop_if_cancelled
from ...checkpoint.files import weight_entry_names, weight_files
from ...checkpoint.quantisation import MODELOPT_CONFIG, refuse_gguf
from ...checkpoint.safetensors_stream import blank
from ...config import StartupError
from ...engine.load import Suspension
from ...engine.loop import FatalError
from ...engine.scheduler import Scheduler
from .. import checks, executors, limits
from ..deployment import Deployment
from ..engine_client import EngineClient
from ..errors import CallError, ErrorKind, backend_errors, invalid, quote
from . import uploads
from .groups import GroupParams, Groups, TensorSpec
from .paths import confine
from .staging import Staging, Turn

T = TypeVar("T")


class WeightUpdater:
    """Stages new weights beside the engine, and swaps them in between two steps.

    Its public methods belong to the event loop. The swap, the new version and the new KV epoch are
    one command, so no step mixes two versions or reads KV that other weights computed. Each update
    returns its version, which is the next free number unless the caller gave one.
    """

    def __init__(self, engine: EngineClient, deployment: Deployment, staging: Staging) -> None:
        self._engine, self._deployment, self._staging = engine, deployment, staging
        self._groups = Groups(deployment.config, deployment.backend["device"])
        self._counted_versions = map(str, itertools.count(1))
        # Some protocols bracket a trainer's broadcasts. Each still takes effect at once.
        self.is_series_open = False

    async def from_upload(self, upload: uploads.Upload[str]) -> str:
        """The upload ends with the version."""
        weights = self._weights

        async def update(turn: Turn) -> str:
            tensors, version = await uploads.receive(upload, uploads.fitting(weights), turn)
            return await self._update(turn, "data", partial(weights.stage, tensors), version)

        return await self._staging.run(update)

    async def from_folder(self, path: str, version: str) -> str:
        weights, allowed = self._weights, self._deployment.allowed_paths
        checks.count("path", len(path), limits.PATH_CHARS, "characters")

        def stage() -> StagedWeights:
            folder = confine(path, allowed, ["config.json", MODELOPT_CONFIG])
            try:
                refuse_gguf(folder)
                confine(path, allowed, weight_entry_names(folder))
                confine(path, allowed, [file.name for file in weight_files(folder)])
            except StartupError as error:
                raise InputError(str(error)) from None
            return weights.stage_folder(folder)

        async def update(turn: Turn) -> str:
            await turn.take()
            return await self._update(turn, "path", stage, version)

        return await self._staging.run(update)

    async def from_urls(self, urls: Sequence[str], version: str) -> str:
        weights = self._weights
        if not self._deployment.config.allow_remote_weights:
            raise invalid("urls", "the server fetches weights only with --allow-remote-weights")
        checks.count("urls", len(urls), limits.TENSORS)
        if not (urls and all(re.match("(?i)https?://", url) for url in urls)):
            raise invalid("urls", "must be one or more http or https URLs")
        checks.version("version", version)
        download = partial(uploads.download, urls, uploads.fitting(weights))
        return await self._from_transfer("urls", download, version)

    async def from_group(
        self, group_name: str, specs: Sequence[TensorSpec], version: str, *, is_flat: bool = False
    ) -> str:
        """With `is_flat`, one broadcast has the bytes of all the tensors."""
        receive = partial(self._groups.receive, group_name, specs, self._weights, is_flat)
        return await self._from_transfer("tensors", receive, version)

    async def set_to_zero(self, names: Collection[str]) -> None:
        """Wipe weights and keep the version, so that a trainer can test its next update."""
        shapes = self._tensors.shapes

        async def zeros(turn: Turn) -> dict[str, RawTensor]:
            await turn.take()
            return {name: blank("bfloat16", shapes[name]) for name in names}

        if names:
            await self._from_transfer("tensors", zeros, self._engine.load.weight_version)

    def check_backend(self, backend: str) -> None:
        self._groups.choose_backend(backend)

    async def join_group(self, params: GroupParams) -> None:
        await self._engine.unless_stopping(partial(self._groups.join, self._weights, params))

    async def leave_group(self, group_name: str) -> None:
        self._groups.leave(group_name)

    def leave_groups(self) -> None:
        self._groups.leave_all()

    async def set_version(self, version: str, field: str = "version") -> None:
        """Rename the present weights. The prefix cache stays."""
        if not checks.version(field, version):
            raise invalid(field, "must not be empty")
        await self._engine.call(lambda scheduler: scheduler.name_weights(version))

    async def read(self, name: str) -> RawTensor:
        self._shape(name)
        return await self._inspect(partial(self._weights.read, name))

    async def read_rows(self, name: str, rows: int, field: str) -> RawTensor:
        """Return `weight[:rows]` as float32."""
        length, *rest = self._shape(name) or (1,)
        rows = len(range(length)[:rows])
        checks.count(field, rows * math.prod(rest), limits.WEIGHT_VALUES, "values")
        return await self._inspect(partial(self._weights.read_rows, name, rows))

    async def digests(self, names: Collection[str], *, as_stored: bool = False) -> dict[str, str]:
        return await self._inspect(partial(self._tensors.digests, set(names), as_stored=as_stored))

    async def checksum(self) -> str:
        return await self._inspect(self._weights.checksum)

    @property
    def names(self) -> list[str]:
        return list(self._tensors.shapes)

    def _shape(self, name: str) -> tuple[int, ...]:
        if not (shapes := uploads.shapes_of(self._tensors, name)):
            raise invalid("name", f"the model has no weight {quote(name)}")
        return shapes[0]

    @property
    def _weights(self) -> Weights:
        if (weights := self._deployment.capabilities.weights) is None:
            raise CallError(ErrorKind.WRONG_STATE, "sim has no tensors")
        return weights

    @property
    def _tensors(self) -> Weights:
        """The weights, for a call that reads their values."""
        if not (weights := self._weights).keeps_tensors:
            raise CallError(ErrorKind.WRONG_STATE, "sim has no tensors, but only their checksum")
        return weights

    async def _from_transfer(
        self, field: str, transfer: Callable[[Turn], Awaitable[dict[str, RawTensor]]], version: str
    ) -> str:
        async def update(turn: Turn) -> str:
            stage = partial(self._weights.stage, await transfer(turn))
            return await self._update(turn, field, stage, version)

        return await self._staging.run(update)

    async def _update(
        self, turn: Turn, field: str, stage: Callable[[], StagedWeights], version: str
    ) -> str:
        checks.version("version", version)
        with backend_errors(field):
            staged = await executors.run_to_end(self._deployment.executors.weights, stage)
        turn.callback(staged.clear)
        return await self._between_steps(partial(self._swap, staged, version))

    def _swap(self, staged: StagedWeights, version: str, scheduler: Scheduler) -> str:
        with_checksum = self._deployment.config.is_disaggregated
        swap = self._weights.prepare_swap(staged, with_checksum=with_checksum)
        stop_if_cancelled()
        try:
            swap.commit()
            present = scheduler.load().weight_version
            version = version or next(each for each in self._counted_versions if each != present)
            scheduler.replace_weights(version, swap.checksum)
        except Exception as error:
            raise FatalError(f"a swap of weights failed midway: {error!r}") from error
        return version

    async def _inspect(self, work: Callable[[], T]) -> T:
        return await self._engine.unless_stopping(partial(self._between_steps, lambda _: work()))

    async def _between_steps(self, work: Callable[[Scheduler], T]) -> T:
        def command(scheduler: Scheduler) -> T:
            if Suspension.WEIGHTS_RELEASED in scheduler.load().suspensions:
                problem = "the weights are released; call ResumeMemory first"
                raise CallError(ErrorKind.WRONG_STATE, problem)
            return work(scheduler)

        with backend_errors("tensors"):
            return await self._engine.call(command)
