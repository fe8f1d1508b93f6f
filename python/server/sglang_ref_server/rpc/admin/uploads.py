"""Tensors from a call's stream of pieces, or from URLs."""

import asyncio
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from grpc import StatusCode

from sglang_scheduler.proto.admin import admin_pb2 as pb

from ...backend import InputError, RawTensor
from ...checkpoint.safetensors_stream import Admit, Reader
from ...worker import executors, limits
from ...worker.errors import CallError
from ...worker.generation import media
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
        while piece := await _next(pieces):
            reader.feed(piece.data)
            piece.ClearField("data")
            settings.MergeFrom(piece)
            if piece.is_last:
                return reader.finish()
    raise CallError(StatusCode.ABORTED, "is_last: the upload ended without it, so nothing changed")


async def download(urls: Sequence[str], admit: Admit) -> dict[str, RawTensor]:
    reader, is_over = Reader(admit), threading.Event()

    def fetch(url: str) -> dict[str, RawTensor]:
        for piece in media.fetch("urls", url, limits.WEIGHTS_FETCH_SECONDS):
            if is_over.is_set():
                return {}
            reader.feed(piece)
        return reader.finish()

    try:
        with statuses("urls"):
            return [await executors.run_apart(partial(fetch, url)) for url in urls][-1]
    finally:
        is_over.set()


async def _next(pieces: AsyncIterator[Piece]) -> Piece | None:
    """A silent upload would keep every other update waiting."""
    try:
        return await asyncio.wait_for(anext(pieces, None), limits.UPLOAD_SILENCE_SECONDS)
    except asyncio.TimeoutError:
        problem = f"data: none came for {limits.UPLOAD_SILENCE_SECONDS} s, so nothing changed"
        raise CallError(StatusCode.DEADLINE_EXCEEDED, problem) from None
