"""Weights and adapters of which sim keeps only a hash, which changes its noise."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

from ...backend import (
    ADAPTER_FILES,
    GroupOptions,
    InputError,
    RawTensor,
    Receiver,
    StagedWeights,
    Swap,
)
from ...cancellation import stop_if_cancelled
from ...checkpoint.files import read_json, weight_files
from ...checkpoint.lora_settings import check_settings
from ...checkpoint.safetensors_stream import stored_ranges
from ...config import StartupError
from ...engine.conditioning import Conditioning

Digests = dict[str, str]  # Each tensor's name has the hash of its bytes.
_PIECE_BYTES = 16 << 20


class _Staged(Digests):
    is_whole = False  # A whole checkpoint replaces all that came before.


class HashedWeights:
    """Implements `backend.Weights`, which says which thread calls what.

    Equal tensors give equal noise, by whichever route and in however many updates they came.
    """

    keeps_tensors = False
    shapes = disk_shapes = MappingProxyType[str, tuple[int, ...]]({})

    def __init__(self, own_folder: Path, join: Callable[[GroupOptions], Receiver]) -> None:
        self._own_folder, self._join = own_folder, join
        self._digests: Digests = {}
        self._sum = 0  # This adds up a hash of each name and digest, so order does not matter.

    def salt(self, conditioning: Conditioning) -> int:
        """Return what is added to each token before it is hashed."""
        adapter = conditioning.adapter
        return self._sum % 2**64 + (int(adapter.digest[:16], 16) if adapter else 0)

    def stage(self, tensors: dict[str, RawTensor]) -> StagedWeights:
        return _Staged({name: _digest(tensors.pop(name)) for name in [*tensors]})

    def stage_folder(self, folder: Path) -> StagedWeights:
        """A folder without weights is known by its path. The model's own undoes all updates."""
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        staged = _Staged()
        staged.is_whole = True
        if folder == self._own_folder:
            return staged
        try:
            files = weight_files(folder)
        except StartupError as error:
            raise InputError(str(error)) from None
        if not any(map(os.path.exists, files)):
            staged[""] = os.fspath(folder)
            return staged
        for file in files:
            staged.update(_file_digests(file))
        return staged

    def join(self, options: GroupOptions) -> Receiver:
        return self._join(options)

    def prepare_swap(self, staged: StagedWeights, *, with_checksum: bool) -> Swap:
        assert isinstance(staged, _Staged)
        digests, total = ({}, 0) if staged.is_whole else (self._digests, self._sum)
        for name, digest in staged.items():
            total += _term(name, digest) - (_term(name, digests[name]) if name in digests else 0)

        def commit() -> None:
            digests.update(staged)
            self._digests, self._sum = digests, total

        return Swap(commit, _hash(total))

    def checksum(self) -> str:
        return _hash(self._sum)

    def read(self, name: str) -> NoReturn:
        raise InputError("sim has no tensors")

    def read_rows(self, name: str, rows: int) -> NoReturn:
        self.read(name)

    def digests(self, names: Collection[str], *, as_stored: bool) -> NoReturn:
        self.read("")

    def release_weights(self) -> None:
        """There is no memory to give back, or to take again."""

    restore_weights = release_kv = restore_kv = release_weights


@dataclass(frozen=True, slots=True)
class HashedAdapter:
    name: str
    digest: str


def load_adapter(name: str, folder: Path) -> HashedAdapter:
    """An adapter's folder may lack the weights. Then its name stands for them."""
    settings_path, weights_path = (folder / file_name for file_name in ADAPTER_FILES)
    try:
        settings = read_json(settings_path)
    except StartupError as error:
        raise InputError(str(error)) from None
    check_settings(settings)
    digests = _file_digests(weights_path) if weights_path.exists() else {"": name}
    return _adapter(name, settings, digests)


def build_adapter(
    name: str, settings: Mapping[str, Any], tensors: Mapping[str, RawTensor]
) -> HashedAdapter:
    check_settings(settings)
    return _adapter(name, settings, {key: _digest(tensor) for key, tensor in tensors.items()})


def _adapter(name: str, settings: Mapping[str, Any], digests: Digests) -> HashedAdapter:
    scale = [settings.get(key) for key in ("r", "lora_alpha")]
    return HashedAdapter(name, _hash([scale, sorted(digests.items())]))


def _digest(tensor: RawTensor) -> str:
    digest, data = hashlib.sha256(), memoryview(tensor.data)
    for start in range(0, len(data), _PIECE_BYTES):
        stop_if_cancelled()
        digest.update(data[start : start + _PIECE_BYTES])
    return digest.hexdigest()


def _file_digests(path: Path) -> Digests:
    digests = {}
    try:
        with path.open("rb") as file:
            for name, places in stored_ranges(file).items():
                digest = hashlib.sha256()
                file.seek(places.start)
                for start in places[::_PIECE_BYTES]:
                    stop_if_cancelled()
                    digest.update(file.read(min(_PIECE_BYTES, places.stop - start)))
                digests[name] = digest.hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    return digests


def _term(name: str, digest: str) -> int:
    return int(_hash([name, digest]), 16)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
