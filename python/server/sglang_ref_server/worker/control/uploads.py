"""Tensors from a caller's stream of safetensors bytes, or from URLs."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

from ...backend import InputError, RawTensor, Weights
from ...cancellation import stop_if_cancelled
from ...checkpoint.safetensors_stream import Admit, Reader
from .. import downloads, executors, limits
from ..errors import CallError, ErrorKind, backend_errors
from ..timeouts import within
from .staging import Turn

T = TypeVar("T")
# An upload yields bytes and then its settings. One that ends without them was cut off.
Upload = AsyncIterator[bytes | T]


def fitting(weights: Weights) -> Admit:
    def admit(name: str, shape: tuple[int, ...], _: int) -> None:
        if not weights.keeps_tensors:
            return
        if not (known := shapes_of(weights, name)):
            raise InputError(f"the model has no weight {name!r:.200}")
        if shape not in known:
            raise InputError(f"{name} has shape {shape}, but the model's is {known[0]}")

    return admit


def shapes_of(weights: Weights, name: str) -> list[tuple[int, ...]]:
    """List the shapes that go with a name. A tensor that is transposed on disk has two."""
    return [shapes[name] for shapes in (weights.shapes, weights.disk_shapes) if name in shapes]


def within_adapter_limits() -> Admit:
    count = total = 0

    def admit(_: str, __: tuple[int, ...], size: int) -> None:
        nonlocal count, total
        count, total = count + 1, total + size
        if total > limits.ADAPTER_BYTES or count > limits.TENSORS:
            problem = f"{limits.TENSORS} tensors and {limits.ADAPTER_BYTES} bytes"
            raise InputError(f"an adapter may have at most {problem}")

    return admit


async def receive(upload: Upload[T], admit: Admit, turn: Turn) -> tuple[dict[str, RawTensor], T]:
    """The turn is taken only once the upload is large or whole, so a trickle delays nobody."""
    reader, deadline = Reader(admit), time.monotonic() + limits.UPLOAD_SECONDS
    turn.callback(reader.close)

    async def read(most_bytes: float) -> T | None:
        while turn.received_bytes <= most_bytes:
            if not isinstance(piece := await _next(upload, deadline), bytes):
                return piece
            reader.feed(piece)
            turn.count(len(piece))
        return None

    with backend_errors("data"):
        settings = await read(limits.UPLOAD_BYTES_OUT_OF_TURN)
        await turn.take()
        if settings is None:
            settings = await turn.paced("data", read(math.inf))
        assert settings is not None
        return reader.finish(), settings


async def download(urls: Sequence[str], admit: Admit, turn: Turn) -> dict[str, RawTensor]:
    reader = Reader(admit)
    turn.callback(reader.close)

    def fetch() -> dict[str, RawTensor]:
        for url in urls:
            for piece in downloads.fetch("urls", url, limits.WEIGHTS_FETCH_SECONDS):
                stop_if_cancelled()
                reader.feed(piece)
                turn.count(len(piece))
            tensors = reader.finish()
        return tensors

    await turn.take()
    with backend_errors("urls"):
        return await turn.paced("urls", executors.run_apart(fetch))


async def _next(upload: Upload[T], deadline: float) -> bytes | T:
    silence_s, left_s = limits.UPLOAD_SILENCE_SECONDS, deadline - time.monotonic()
    try:
        if left_s <= 0:
            raise asyncio.TimeoutError
        piece = await within(min(silence_s, left_s), anext(upload, None))
    except asyncio.TimeoutError:
        problem = f"none came for {silence_s} s"
        if left_s < silence_s:
            problem = f"the upload took over {limits.UPLOAD_SECONDS} s"
        raise CallError(ErrorKind.TIMED_OUT, f"data: {problem}, so nothing changed") from None
    if piece is None:
        problem = "is_last: the upload ended without it, so nothing changed"
        raise CallError(ErrorKind.ABORTED, problem)
    return piece
