"""The RPCs that replace and read weights."""

import itertools
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial

from grpc import StatusCode

from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...backend import InputError
from ...checkpoint.files import weight_files
from ...config import StartupError
from ...engine.loop import FatalError
from ...engine.scheduler import Scheduler
from ...worker import checks, executors, limits
from ...worker.control.adapters import Slot
from ...worker.control.paths import confine
from ...worker.errors import CallError, invalid, quote
from ...worker.worker import Site
from . import uploads
from .groups import Groups
from .turns import Turns, statuses

_PIECE_BYTES = 1 << 20
_VERSION = re.compile(r"(?! )[ -+\--~]*(?<! )")  # What a header holds, but for the comma.


class WeightCalls:
    def __init__(self, site: Site, turns: Turns, groups: Groups) -> None:
        self._deployment, self._turns, self._groups = site.deployment, turns, groups
        self._counted_versions = map(str, itertools.count(1))

    async def from_bytes(
        self, pieces: AsyncIterator[pb.UpdateWeightsRequest]
    ) -> pb.UpdateWeightsResponse:
        weights, settings = self._turns.weights, pb.UpdateWeightsRequest()
        async with self._turns.staging:
            tensors = await uploads.receive(pieces, uploads.fitting(weights.shapes), settings)
            return await self._update("data", partial(weights.stage, tensors), settings.version)

    async def from_folder(
        self, message: pb.UpdateWeightsFromFolderRequest
    ) -> pb.UpdateWeightsResponse:
        weights, allowed = self._turns.weights, self._deployment.allowed_paths
        checks.count("path", len(message.path), limits.PATH_CHARS, "characters")

        def stage() -> object:
            folder = confine(message.path, allowed, ["model.safetensors.index.json", "config.json"])
            try:
                confine(message.path, allowed, [path.name for path in weight_files(folder)])
            except StartupError as error:
                raise InputError(str(error)) from None
            return weights.stage_folder(folder)

        async with self._turns.staging:
            return await self._update("path", stage, message.version)

    async def from_urls(self, message: pb.UpdateWeightsFromUrlsRequest) -> pb.UpdateWeightsResponse:
        weights = self._turns.weights
        if not self._deployment.config.allow_remote_weights:
            raise invalid("urls", "the server fetches weights only with --allow-remote-weights")
        checks.count("urls", len(message.urls), limits.TENSORS)
        if not (message.urls and all(re.match("(?i)https?://", url) for url in message.urls)):
            raise invalid("urls", "must be one or more http or https URLs")
        async with self._turns.staging:
            tensors = await uploads.download(message.urls, uploads.fitting(weights.shapes))
            return await self._update("urls", partial(weights.stage, tensors), message.version)

    async def from_group(
        self, message: pb.UpdateWeightsFromGroupRequest
    ) -> pb.UpdateWeightsResponse:
        weights = self._turns.weights
        tensors = await self._groups.receive(message)
        async with self._turns.staging:
            return await self._update("tensors", partial(weights.stage, tensors), message.version)

    async def set_version(self, message: pb.SetWeightVersionRequest) -> pb.UpdateWeightsResponse:
        if not (version := _checked_version(message.version)):
            raise invalid("version", "must not be empty")
        await self._turns.between_steps(lambda own: own.name_weights(version), needs_weights=False)
        return pb.UpdateWeightsResponse(version=version)

    async def read(
        self, message: pb.GetWeightRequest
    ) -> AsyncGenerator[pb.GetWeightResponse, None]:
        weights, name = self._turns.weights, message.name
        if name not in weights.shapes:
            raise invalid("name", f"the model has no weight {quote(name)}")
        raw = await self._turns.between_steps(lambda _: weights.read(name), needs_weights=True)
        spec = pb.TensorSpec(name=name, dtype=raw.dtype, shape=raw.shape)
        for start in range(0, len(raw.data), _PIECE_BYTES):
            data = bytes(raw.data[start : start + _PIECE_BYTES])
            yield pb.GetWeightResponse(spec=None if start else spec, data=data)

    async def checksum(self, _: pb.GetWeightsChecksumRequest) -> pb.GetWeightsChecksumResponse:
        weights = self._turns.weights
        digest = await self._turns.between_steps(lambda _: weights.checksum(), needs_weights=True)
        return pb.GetWeightsChecksumResponse(sha256=digest)

    async def load_adapter(
        self, pieces: AsyncIterator[pb.LoadAdapterRequest]
    ) -> pb.LoadAdapterResponse:
        if (build := self._deployment.capabilities.build_adapter) is None:
            raise CallError(StatusCode.FAILED_PRECONDITION, "only real causal models take adapters")
        given = pb.LoadAdapterRequest()
        async with self._turns.staging:
            tensors = await uploads.receive(pieces, uploads.within_adapter_limits(), given)
            name = checks.request_id("name", given.name)
            checks.count(
                "config_json", len(given.config_json), limits.CUSTOM_PARAMS_BYTES, "characters"
            )
            try:
                settings = dict(json.loads(given.config_json).items())
            except (ValueError, AttributeError, RecursionError):
                raise invalid("config_json", "must be a JSON object") from None
            with statuses("data"):
                adapter = await executors.run(
                    executors.MODEL, partial(build, name, settings, tensors)
                )
                adapters = self._deployment.adapters
                if (old := adapters.find(name)) is not None:
                    adapters.remove(old.lora_id)
                adapters.add(Slot(lora_id=name, path="", pinned=given.pinned, adapter=adapter))
        return pb.LoadAdapterResponse()

    async def _update(
        self, field: str, stage: Callable[[], object], version: str
    ) -> pb.UpdateWeightsResponse:
        weights, version = self._turns.weights, _checked_version(version)
        with statuses(field):
            staged = await executors.run(executors.WEIGHTS, stage)

        def swap(scheduler: Scheduler) -> str:
            try:
                weights.swap(staged)
                digest = weights.checksum() if self._deployment.config.is_disaggregated else ""
            except InputError:  # This refusal comes before any tensor is replaced.
                raise
            except Exception as error:
                raise FatalError(f"a swap of weights failed midway: {error!r}") from error
            present = scheduler.load().weight_version
            name = version or next(each for each in self._counted_versions if each != present)
            scheduler.replace_weights(name, digest)
            return name

        return pb.UpdateWeightsResponse(
            version=await self._turns.between_steps(swap, needs_weights=True)
        )


def _checked_version(version: str) -> str:
    checks.count("version", len(version), limits.VERSION_CHARS, "characters")
    if not _VERSION.fullmatch(version):
        raise invalid("version", "must be printable ASCII, with no comma and no space at an end")
    return version
