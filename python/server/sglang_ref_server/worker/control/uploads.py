"""Tensors from a caller's stream of safetensors bytes, or from URLs."""

import asyncio
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from ...backend import InputError, RawTensor
from ...checkpoint.safetensors_stream import Admit, Reader
from .. import downloads, executors, limits
from ..errors import CallError, ErrorKind, backend_errors
from ..timeouts import within

T = TypeVar("T")
# An upload yields bytes and then its settings. One that ends without them was cut off.
Upload = AsyncIterator[bytes | T]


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


async def receive(upload: Upload[T], admit: Admit) -> tuple[dict[str, RawTensor], T]:
    reader = Reader(admit)
    with backend_errors("data"):
        while (piece := await _next(upload)) is not None:
            if not isinstance(piece, bytes):
                return reader.finish(), piece
            reader.feed(piece)
    raise CallError(ErrorKind.ABORTED, "is_last: the upload ended without it, so nothing changed")


async def download(urls: Sequence[str], admit: Admit) -> dict[str, RawTensor]:
    reader, is_over = Reader(admit), threading.Event()

    def fetch(url: str) -> dict[str, RawTensor]:
        for piece in downloads.fetch("urls", url, limits.WEIGHTS_FETCH_SECONDS):
            if is_over.is_set():
                return {}
            reader.feed(piece)
        return reader.finish()

    try:
        with backend_errors("urls"):
            return [await executors.run_apart(partial(fetch, url)) for url in urls][-1]
    finally:
        is_over.set()


async def _next(pieces: AsyncIterator[T]) -> T | None:
    """A silent upload would keep every other update waiting."""
    try:
        return await within(limits.UPLOAD_SILENCE_SECONDS, anext(pieces, None))
    except asyncio.TimeoutError:
        problem = f"data: none came for {limits.UPLOAD_SILENCE_SECONDS} s, so nothing changed"
        raise CallError(ErrorKind.TIMED_OUT, problem) from None
