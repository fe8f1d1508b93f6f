"""The RPCs that replace and read weights, and upload adapters."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import TypeVar

from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...worker import limits
from ...worker.control.adapter_loader import AdapterSettings
from ...worker.control.groups import GroupParams, TensorSpec
from ...worker.control.uploads import Upload
from ...worker.worker import Worker

T = TypeVar("T")
Piece = TypeVar("Piece", pb.UpdateWeightsRequest, pb.LoadAdapterRequest)

_PIECE_BYTES = 1 << 20


class WeightRpcs:
    def __init__(self, worker: Worker) -> None:
        self._weights, self._adapter_loader = worker.weights, worker.adapter_loader

    async def from_bytes(
        self, pieces: AsyncIterator[pb.UpdateWeightsRequest]
    ) -> pb.UpdateWeightsResponse:
        upload = _upload(pieces, pb.UpdateWeightsRequest(), lambda given: given.version)
        return pb.UpdateWeightsResponse(version=await self._weights.from_upload(upload))

    async def from_folder(
        self, message: pb.UpdateWeightsFromFolderRequest
    ) -> pb.UpdateWeightsResponse:
        version = await self._weights.from_folder(message.path, message.version)
        return pb.UpdateWeightsResponse(version=version)

    async def from_urls(self, message: pb.UpdateWeightsFromUrlsRequest) -> pb.UpdateWeightsResponse:
        version = await self._weights.from_urls(message.urls, message.version)
        return pb.UpdateWeightsResponse(version=version)

    async def from_group(
        self, message: pb.UpdateWeightsFromGroupRequest
    ) -> pb.UpdateWeightsResponse:
        # One entry beyond the limit is enough for the worker to refuse them all.
        given = message.tensors[: limits.TENSORS + 1]
        specs = [TensorSpec(each.name, each.dtype, each.shape) for each in given]
        version = await self._weights.from_group(message.group_name, specs, message.version)
        return pb.UpdateWeightsResponse(version=version)

    async def join_group(self, message: pb.InitWeightsGroupRequest) -> pb.InitWeightsGroupResponse:
        self._weights.check_backend(message.backend)
        params = GroupParams(
            group_name=message.group_name,
            master_address=message.master_address,
            master_port=message.master_port,
            rank=message.rank,
            world_size=message.world_size,
            backend=message.backend,
            timeout_s=message.timeout_s,
        )
        await self._weights.join_group(params)
        return pb.InitWeightsGroupResponse()

    async def leave_group(
        self, message: pb.DestroyWeightsGroupRequest
    ) -> pb.DestroyWeightsGroupResponse:
        await self._weights.leave_group(message.group_name)
        return pb.DestroyWeightsGroupResponse()

    async def set_version(self, message: pb.SetWeightVersionRequest) -> pb.UpdateWeightsResponse:
        await self._weights.set_version(message.version)
        return pb.UpdateWeightsResponse(version=message.version)

    async def read(
        self, message: pb.GetWeightRequest
    ) -> AsyncGenerator[pb.GetWeightResponse, None]:
        raw = await self._weights.read(message.name)
        spec = pb.TensorSpec(name=message.name, dtype=raw.dtype, shape=raw.shape)
        for start in range(0, len(raw.data), _PIECE_BYTES):
            data = bytes(raw.data[start : start + _PIECE_BYTES])
            yield pb.GetWeightResponse(spec=None if start else spec, data=data)

    async def checksum(self, _: pb.GetWeightsChecksumRequest) -> pb.GetWeightsChecksumResponse:
        return pb.GetWeightsChecksumResponse(sha256=await self._weights.checksum())

    async def load_adapter(
        self, pieces: AsyncIterator[pb.LoadAdapterRequest]
    ) -> pb.LoadAdapterResponse:
        upload = _upload(pieces, pb.LoadAdapterRequest(), _adapter_settings)
        await self._adapter_loader.from_upload(upload)
        return pb.LoadAdapterResponse()


async def _upload(
    pieces: AsyncIterator[Piece], gathered: Piece, settings: Callable[[Piece], T]
) -> Upload[T]:
    """Any piece may carry settings beside its data, so they are gathered until the last."""
    async for piece in pieces:
        yield piece.data
        piece.ClearField("data")
        piece.DiscardUnknownFields()  # Merging would let them pile up.
        gathered.MergeFrom(piece)
        if piece.is_last:
            yield settings(gathered)
            return


def _adapter_settings(given: pb.LoadAdapterRequest) -> AdapterSettings:
    return AdapterSettings(name=given.name, config_json=given.config_json, pinned=given.pinned)
