"""Tensors from a call's stream of pieces, or from URLs."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TypeVar

from grpc import StatusCode

from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...features import InputError, RawTensor
from ...safetensors_stream import Admit, Reader
from .. import limits, media
from ..errors import CallError
from .turns import statuses

Piece = TypeVar("Piece", pb.UpdateWeightsRequest, pb.LoadAdapterRequest)


def fitting(shapes: Mapping[str, tuple[int, ...]]) -> Admit:
    def admit(name: str, shape: tuple[int, ...], _: int) -> None:
        if name not in shapes:
            raise InputError(f"the model has no weight {name!r:.200}")
        if shape != shapes[name]:
            raise InputError(f"{name} has shape {shape}, but the model's is {shapes[name]}")

    return admit


def within_adapter_limits() -> Admit:
    count = total = 0

    def admit(_: str, __: tuple[int, ...], size: int) -> None:
        nonlocal count, total
        count, total = count + 1, total + size
        if total > limits.ADAPTER_BYTES or count > limits.TENSORS:
            problem = f"{limits.TENSORS} tensors and {limits.ADAPTER_BYTES} bytes"
            raise InputError(f"an adapter may have at most {problem}")

    return admit


async def receive(
    pieces: AsyncIterator[Piece], admit: Admit, settings: Piece
) -> dict[str, RawTensor]:
    """The pieces' other fields are gathered in `settings`."""
    reader = Reader(admit)
    with statuses("data"):
        async for piece in pieces:
            reader.feed(piece.data)
            piece.ClearField("data")
            settings.MergeFrom(piece)
            if piece.is_last:
                return reader.finish()
    raise CallError(StatusCode.ABORTED, "is_last: the upload ended without it, so nothing changed")


def download(urls: Sequence[str], admit: Admit) -> dict[str, RawTensor]:
    """It blocks."""
    reader, tensors = Reader(admit), {}
    with statuses("urls"):
        for url in urls:
            for piece in media.fetch("urls", url, limits.WEIGHTS_FETCH_SECONDS):
                reader.feed(piece)
            tensors = reader.finish()
    return tensors
