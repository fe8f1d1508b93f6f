"""Reads, replaces and releases a loaded model's tensors while it is served."""

import contextlib
import ctypes
import gc
import hashlib
import mmap
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Protocol

import torch
from torch import Tensor

from ...backend import GroupOptions, InputError, NoMemoryError, RawTensor, Receiver
from ...config import StartupError
from .. import device as devices
from ..transfer import as_raw, as_tensor
from .broadcast import Group

_KEPT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class WeightSource(Protocol):
    """Tensors for a model to load: a checkpoint, a staged update, or released weights."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> Tensor:
        """Return a tensor. Each name may be read only once."""


class WeightStore(Protocol):
    """A model's weights and KV pool, whether it runs on `llama` or on transformers.

    Any thread may use `shapes` and `load_folder`. The rest is for the engine's thread.
    """

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of every tensor that an update may name."""

    def load_folder(self, folder: Path) -> dict[str, Tensor]:
        """Read another checkpoint's tensors under this model's names, and change nothing."""

    def names(self) -> Collection[str]:
        """List the stored tensors. Tied tensors appear under one name."""

    def read_weight(self, name: str) -> Tensor: ...

    def settle_ties(self, tensors: dict[str, Tensor]) -> None:
        """Leave one name for each tied tensor of an update, before `load_weights` takes it.

        This is the last chance to refuse the update with InputError.
        """

    def load_weights(self, source: WeightSource) -> None:
        """Replace the weights that the source has, and keep the others."""

    def drop_weights(self) -> None: ...

    def allocate_kv(self) -> None: ...

    def free_kv(self) -> None: ...


class Staged(dict[str, Tensor]):
    """A checked update. Reading a tensor removes it, so an update needs at most one extra copy."""

    def read(self, name: str) -> Tensor:
        return self.pop(name)


class HotSwapper:
    """Implements `backend.Weights` on a `WeightStore`. That protocol says which thread calls what.

    Staging checks and converts an update without touching the model, so the engine waits only for
    the swap. Released weights stay in a temporary file until they are restored.
    """

    def __init__(
        self, store: WeightStore, device: torch.device, cast_to: torch.dtype | None
    ) -> None:
        self._store, self._device = store, device
        self._folder_type = cast_to  # A folder is cast as it would be when the server starts.
        self._cast_to = cast_to if device.type == "cuda" else None
        self._spill: _Spill | None = None
        self.shapes = store.shapes

    def stage(self, tensors: dict[str, RawTensor]) -> object:
        return Staged(
            {name: self._checked(name, as_tensor(tensors.pop(name))) for name in [*tensors]}
        )

    def stage_folder(self, folder: Path) -> object:
        try:
            tensors = self._store.load_folder(folder)
        except StartupError as error:
            raise InputError(str(error)) from None
        staged = Staged()
        for name in list(tensors):
            tensor = self._checked(name, tensors.pop(name))
            staged[name] = _private_copy(tensor, self._folder_type or tensor.dtype)
        return staged

    def join(self, options: GroupOptions) -> Receiver:
        return Group(options, self._device)

    def swap(self, staged: object) -> None:
        assert isinstance(staged, Staged)
        self._store.settle_ties(staged)
        with self._on_device():
            self._store.load_weights(staged)
        _return_memory()

    def read(self, name: str) -> RawTensor:
        with self._reporting_shortage(), self._on_device():
            return as_raw(self._store.read_weight(name))

    def checksum(self) -> str:
        digest = hashlib.sha256()
        with self._reporting_shortage(), self._on_device():
            for name in sorted(self._store.names()):
                digest.update(name.encode())
                digest.update(as_raw(self._store.read_weight(name).float()).data)
        return digest.hexdigest()

    def release_weights(self) -> None:
        with self._moving_memory():
            self._spill = _Spill(self._store)
            self._store.drop_weights()

    def restore_weights(self) -> None:
        assert self._spill is not None
        with self._moving_memory():
            try:
                self._store.load_weights(self._spill)
            except BaseException:
                self._store.drop_weights()
                raise
            self._spill.file.close()

    def release_kv(self) -> None:
        with self._moving_memory():
            self._store.free_kv()

    def restore_kv(self) -> None:
        with self._moving_memory():
            self._store.allocate_kv()

    @contextlib.contextmanager
    def _moving_memory(self) -> Iterator[None]:
        with self._reporting_shortage(), self._on_device():
            yield
        _return_memory()

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        if self._cast_to or tensor.dtype not in _KEPT_TYPES:
            # Arithmetic is float32 at most, and float32 holds every 8-bit type.
            tensor = tensor.to(self._cast_to or torch.float32)
        if not all(bound.isfinite() for bound in tensor.aminmax()):
            raise InputError(f"{name} has values that are not finite")
        return tensor

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        with torch.inference_mode(), devices.selected(self._device):
            yield

    @contextlib.contextmanager
    def _reporting_shortage(self) -> Iterator[None]:
        try:
            with devices.shortage_as_memory_error():
                yield
        except (OSError, MemoryError) as error:
            raise NoMemoryError(str(error).partition("\n")[0] or "out of memory") from None


class _Spill:
    """Released weights, in a file that has no name and so cannot be left behind."""

    def __init__(self, store: WeightStore) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
        for name in store.names():
            tensor = store.read_weight(name)
            self._places[name] = self.file.tell(), tensor.shape, tensor.dtype
            self.file.write(as_raw(tensor).data)
        self.file.flush()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> Tensor:
        offset, shape, dtype = self._places[name]
        self.file.seek(offset)
        tensor = torch.empty(shape, dtype=dtype)
        self.file.readinto(as_raw(tensor).data)  # type: ignore[attr-defined]
        return tensor


def _private_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy a tensor away from its file, into memory that returns to the system when freed."""
    memory = mmap.mmap(-1, tensor.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(tensor.shape).copy_(tensor)


def _return_memory() -> None:
    gc.collect(1)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.empty_cache()
    # Only glibc has malloc_trim, and only glibc needs it.
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
