"""A GGUF model, in one file or several, and the folder that stands in for it."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...config import StartupError
from ..files import CONFIG, GENERATION_CONFIG
from .choice import parts_of
from .header import FLOAT_TYPES, Header, TensorInfo, Unreadable, dequantise, read_header
from .settings import model_settings
from .tensors import Placed, place_tensors
from .tokenizer import generation_settings, tokenizer_files

Opener = Callable[[str], IO[bytes]]


class GgufModel:
    """Reads a model's headers once. The opener may give files that are still on the hub."""

    def __init__(self, name: str, opener: Opener = lambda name: open(name, "rb")) -> None:  # noqa: SIM115
        self.files, self._open = parts_of(name), opener

    @cached_property
    def tensors(self) -> dict[str, Placed]:
        with _reading(self.files[0]):
            return place_tensors(self._header.tensors, self._settings)

    def read_bytes(self, info: TensorInfo) -> "np.ndarray[Any, Any]":
        """Return a tensor as it is stored, with the bytes of each row along the last axis."""
        data = np.empty(info.size, np.uint8)
        with _reading(info.file), self._open(info.file) as stream:
            stream.seek(info.offset)
            if stream.readinto(data.data) != info.size:  # type: ignore[attr-defined]
                raise Unreadable("it was cut short while it was being read")
        return data.reshape(*info.shape[:-1], -1)

    def write_config(self, folder: Path) -> None:
        values: Counter[str] = Counter()
        for tensor in self.tensors.values():
            values[tensor.info.ggml_type] += math.prod(tensor.info.shape)
        quantisation = {
            "quant_method": "gguf",
            "type": values.most_common(1)[0][0],
            "weight_bytes": sum(n * (2 if t in FLOAT_TYPES[1:] else 4) for t, n in values.items()),
            "q8_0_values": values["Q8_0"],
        }
        with _reading(self.files[0]):
            generation = generation_settings(self._header.metadata)
        # A family's own default ids would be wrong for this vocabulary.
        ids = {key: value for key, value in generation.items() if key.endswith("_token_id")}
        config = self._settings | ids | {"quantization_config": quantisation}
        _write(folder, {CONFIG: config, GENERATION_CONFIG: generation})

    def write_tokenizer(self, folder: Path) -> None:
        with _reading(self.files[0], "; --tokenizer-path can name another tokenizer"):
            files = tokenizer_files(self._header.metadata)
            files[GENERATION_CONFIG] = generation_settings(self._header.metadata)
        _write(folder, files)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return model_settings(
            self._header, lambda info: dequantise(self.read_bytes(info), info.ggml_type)
        )

    @cached_property
    def _header(self) -> Header:
        whole = Header({}, {})
        for index, file in enumerate(self.files):
            with _reading(file), self._open(file) as stream:
                part = read_header(stream, file)
                place = (part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1)
                if place != (index, len(self.files)) or whole.tensors.keys() & part.tensors.keys():
                    raise Unreadable(
                        "it is not the part of a split model that its name implies; "
                        "the parts must be named like NAME-00001-of-00003.gguf"
                    )
            whole.tensors.update(part.tensors)
            if index == 0:
                whole.metadata.update(part.metadata)
        return whole


@contextlib.contextmanager
def _reading(file: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise StartupError(f"cannot read {file}: {error}{advice}") from None
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror or error}") from None


def _write(folder: Path, files: dict[str, dict[str, Any]]) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(json.dumps(content, ensure_ascii=False).encode())
