"""Decodes an image file into upright RGB pixels."""

import contextlib
import io
import math
import struct
import time
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .backend import Effort, HeavyImageError, InputError
from .cancellation import stop_if_cancelled

MOST_PIXELS = 64_000_000
_MOST_ELONGATED = 200  # Processors scale the short side up before they crop.
# For some other formats Pillow starts a program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
# A thread cannot leave a library's call, so these bound the files that it takes on.
_SIDES = {"light": 1536, "medium": 4096, "heavy": math.inf}
_SECONDS = {"light": 0.1, "medium": 1.0}
_EXIF_BYTES = 1 << 16  # Parsing EXIF can take memory that is quadratic in its size.
_TIFF_MARKS = (b"II", b"MM")  # libtiff decodes in one call, with buffers that the file sizes.
_JPEG_PIECE_BYTES = 1024  # A few bytes of a progressive JPEG can cost a pass over all pixels.


class _WatchedFile(io.BytesIO):
    """A file whose every read lets one thread give up on decoding it."""

    def __init__(self, data: bytes, seconds: float) -> None:
        if data.startswith(_TIFF_MARKS):
            raise HeavyImageError
        super().__init__(data)
        self._deadline, self._exif_segments = time.thread_time() + seconds, 0

    def read(self, size: int | None = -1, /) -> bytes:
        stop_if_cancelled()
        data = super().read(size)
        self._exif_segments += data.startswith(b"Exif\0\0")  # Pillow joins those of a JPEG.
        if self._exif_segments > 1 or time.thread_time() > self._deadline:
            raise HeavyImageError
        return data


def read_size(data: bytes) -> tuple[int, int]:
    """Return the width and the height, from the header alone. Raises HeavyImageError."""
    with _explained():
        return _open(_WatchedFile(data, _SECONDS["light"])).size


def decode(data: bytes, *, like_vllm: bool, effort: Effort) -> Image.Image:
    """Return the first frame. Raises HeavyImageError."""
    is_watched = effort != "heavy"
    with _explained():
        image = _open(_WatchedFile(data, _SECONDS[effort]) if is_watched else io.BytesIO(data))
        if max(image.size) > _SIDES[effort]:
            raise HeavyImageError
        if is_watched and image.format in ("JPEG", "MPO"):
            image.decodermaxblock = _JPEG_PIECE_BYTES  # type: ignore[attr-defined]
        image.load()
        exif = image.info.get("exif") or image.info.get("Raw profile type exif", "")
        if is_watched and len(exif) > _EXIF_BYTES:
            raise HeavyImageError
        with contextlib.suppress(SyntaxError, ValueError, TypeError, struct.error):
            ImageOps.exif_transpose(image, in_place=True)  # Damaged EXIF does not spoil pixels.
        if like_vllm:  # vLLM clips deep values, and overlooks an RGB file's transparent colour.
            return image if image.mode == "RGB" else _on_white(image)
        return _on_white(_in_eight_bits(image))


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (HeavyImageError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InputError(f"is not one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders raises its own kinds.
        if "out of memory" in str(error):
            raise MemoryError from None
        raise InputError(f"cannot be read: {error}") from None


def _open(file: io.BytesIO) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    if (pixels := image.width * image.height) > MOST_PIXELS:
        raise ValueError(f"it has {pixels} pixels, but the limit is {MOST_PIXELS}")
    if max(image.size) > _MOST_ELONGATED * min(image.size):
        raise ValueError(f"one side is over {_MOST_ELONGATED} times the other")
    return image


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow clips deeper grey values to 255, which would make most such images white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode.startswith("I;16") or image.format == "PNG":
        grey = (values >> 8).astype(np.uint8)
        if (clear := image.info.get("transparency")) is not None:
            grey[values == clear] = 255
        return Image.fromarray(grey)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 255 or (image.mode == "F" and 0 < high <= 1):
        raise ValueError(f"its values run from {low:g} to {high:g}, on no known scale of grey")
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode not in ("RGBA", "LA", "PA") and "transparency" not in image.info:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    ground = Image.new("RGB", image.size, "white")
    ground.paste(layer, mask=layer)
    return ground
