"""Reads, replaces and releases a loaded model's tensors while it is served."""

import contextlib
import gc
import hashlib
import mmap
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Protocol

import torch
from torch import Tensor

from ...backend import (
    GroupOptions,
    InputError,
    NoMemoryError,
    RawTensor,
    Receiver,
    StagedWeights,
    Swap,
)
from ...cancellation import stop_if_cancelled
from ...config import StartupError
from ...memory import is_shortage, require_room, return_to_system
from .. import device as devices
from ..transfer import as_raw, as_tensor
from .broadcast import Group

_KEPT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_HASHED_VALUES = 1 << 20  # A checksum converts this many to float32 at a time.


class WeightSource(Protocol):
    """Tensors for a model to load: a checkpoint, a staged update, or released weights."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> Tensor:
        """Return a tensor. Each name may be read only once."""


class WeightStore(Protocol):
    """A model's weights and KV pool, whether it runs on `llama` or on transformers.

    Any thread may use the shapes and `load_folder`. The rest is for the engine's thread.
    """

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of every tensor, by its name in memory."""

    @property
    def disk_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The other names and shapes that checkpoints give to these tensors, or to their parts."""

    def load_folder(self, folder: Path) -> dict[str, Tensor]:
        """Read another checkpoint's tensors under this model's names, and change nothing."""

    def names(self) -> Collection[str]:
        """List the stored tensors. Tied tensors appear under one name."""

    def read_weight(self, name: str) -> Tensor: ...

    def read_as_held(self, name: str) -> Tensor:
        """Return a weight for `prepare_weights` to take back. A packed one stays packed."""

    def read_updated(self, names: Iterable[str], update: Mapping[str, Tensor]) -> Iterable[Tensor]:
        """Yield these stored tensors as a settled update would leave them."""

    def settle_names(self, tensors: dict[str, Tensor]) -> Collection[str]:
        """Leave each value of an update under one name, and return what `names` will become.

        This is the last chance to refuse the update with InputError.
        """

    def prepare_weights(self, source: WeightSource, names: Collection[str]) -> Callable[[], None]:
        """Return a function that replaces the weights that the source has, and keeps the others.

        Nothing changes until that runs. Unless the weights were dropped, it needs no memory.
        """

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
    the swap. That keeps the old weights until the new ones need no more memory. Released weights
    stay in a temporary file until they are restored.
    """

    keeps_tensors = True

    def __init__(
        self,
        store: WeightStore,
        device: torch.device,
        cast_to: torch.dtype | None,
        is_quantised: bool = False,
    ) -> None:
        self._store, self._device, self._is_quantised = store, device, is_quantised
        self._folder_type = cast_to  # A folder is cast as it would be when the server starts.
        self._cast_to = cast_to if device.type == "cuda" else None
        self._spill: _Spill | None = None
        self.shapes, self.disk_shapes = store.shapes, store.disk_shapes

    def stage(self, tensors: dict[str, RawTensor]) -> StagedWeights:
        with _reporting_shortage():
            return self._staged({name: as_tensor(tensors.pop(name)) for name in [*tensors]}, False)

    def stage_folder(self, folder: Path) -> StagedWeights:
        with _reporting_shortage():
            try:
                return self._staged(self._store.load_folder(folder), True)
            except StartupError as error:
                if error.__context__ and is_shortage(error.__context__):
                    raise MemoryError(str(error)) from None
                raise InputError(str(error)) from None

    def join(self, options: GroupOptions) -> Receiver:
        with _reporting_shortage():
            # With gloo the tensors land in host memory, so the rank takes nothing of the GPU.
            return Group(options, str(self._device) if options.backend == "nccl" else "cpu")

    def prepare_swap(self, staged: StagedWeights, *, with_checksum: bool) -> Swap:
        assert isinstance(staged, Staged)
        _return_memory()  # The buffers that the tensors arrived in would add to the peak.
        with self._taking_memory():
            names = self._store.settle_names(staged)
            checksum = self._checksum(names, staged) if with_checksum else ""
            pending = [self._store.prepare_weights(staged, names)]

        def commit() -> None:
            with self._on_device():
                pending.pop()()  # The function may refer to the staged tensors, so it goes too.
            _return_memory()

        return Swap(commit, checksum)

    def read(self, name: str) -> RawTensor:
        with self._taking_memory():
            return as_raw(self._store.read_weight(name))

    def read_rows(self, name: str, rows: int) -> RawTensor:
        with self._taking_memory():
            return as_raw(self._store.read_weight(name)[:rows].to(torch.float32, copy=True))

    def digests(self, names: Collection[str], *, as_stored: bool) -> dict[str, str]:
        known = {*self._store.names(), *self.disk_shapes}
        digests = {name: hashlib.sha256() for name in sorted(known.intersection(names))}
        with self._taking_memory():
            for name, digest in digests.items():
                weight = self._store.read_weight(name)
                _hash_values(digest, weight, weight.dtype if as_stored else torch.float32)
        return {name: digest.hexdigest() for name, digest in digests.items()}

    def checksum(self) -> str:
        with self._taking_memory():
            return self._checksum(self._store.names(), {})

    def release_weights(self) -> None:
        with self._taking_memory():
            self._spill = _Spill(self._store)
        with self._on_device():
            self._store.drop_weights()
        _return_memory()

    def restore_weights(self) -> None:
        assert self._spill is not None
        with self._taking_memory():
            try:
                self._store.prepare_weights(self._spill, self._spill.names)()
            except BaseException:
                self._store.drop_weights()
                raise
        self._spill.file.close()
        _return_memory()

    def release_kv(self) -> None:
        with self._on_device():
            self._store.free_kv()
        _return_memory()

    def restore_kv(self) -> None:
        with self._taking_memory():
            self._store.allocate_kv()

    def _staged(self, tensors: dict[str, Tensor], is_from_files: bool) -> Staged:
        devices.require_room_to_compute(0)
        staged = Staged()
        for name in list(tensors):
            stop_if_cancelled()
            staged[name] = tensor = self._checked(name, tensors.pop(name))
            if is_from_files:
                staged[name] = _private_copy(tensor, self._folder_type or tensor.dtype)
        return staged

    def _checksum(self, names: Collection[str], replaced: Mapping[str, Tensor]) -> str:
        digest, names = hashlib.sha256(), sorted(names)
        for name, tensor in zip(names, self._store.read_updated(names, replaced), strict=True):
            digest.update(name.encode())
            _hash_values(digest, tensor)
        return digest.hexdigest()

    @contextlib.contextmanager
    def _taking_memory(self) -> Iterator[None]:
        """Give back whatever a failed attempt took, since a trainer may be waiting for it."""
        try:
            with _reporting_shortage(), self._on_device():
                yield
        except NoMemoryError:
            _return_memory()
            raise

    def _checked(self, name: str, tensor: Tensor) -> Tensor:
        if self._is_quantised and tensor.element_size() == 1:  # Its scales would be left out.
            raise InputError(f"{name} is FP8, but a quantised model takes unquantised tensors")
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
def _reporting_shortage() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # They would keep their tensors alive.
        # An OSError may mean that the disk is full.
        if isinstance(error, OSError | torch.OutOfMemoryError) or is_shortage(error):
            raise NoMemoryError(str(error).partition("\n")[0] or "out of memory") from None
        raise


class _Spill:
    """Released weights, in a file that has no name and so cannot be left behind."""

    def __init__(self, store: WeightStore) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._places: dict[str, tuple[int, torch.Size, torch.dtype]] = {}
        self.names = list(store.names())
        for name in self.names:
            stop_if_cancelled()
            tensor = store.read_as_held(name)
            self._places[name] = self.file.tell(), tensor.shape, tensor.dtype
            self.file.write(as_raw(tensor).data)
        self.file.flush()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str) -> Tensor:
        stop_if_cancelled()
        offset, shape, dtype = self._places[name]
        self.file.seek(offset)
        tensor = torch.empty(shape, dtype=dtype)
        self.file.readinto(as_raw(tensor).data)  # type: ignore[attr-defined]
        return tensor


def same_values(first: Tensor, second: Tensor) -> bool:
    common = torch.promote_types(first.dtype, second.dtype)
    return torch.equal(first.to(common), second.to(common))


def _hash_values(
    digest: "hashlib._Hash", tensor: Tensor, dtype: torch.dtype = torch.float32
) -> None:
    for values in torch.split(tensor.ravel(), _HASHED_VALUES):
        stop_if_cancelled()
        digest.update(as_raw(values.to(dtype)).data)


def _private_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy a tensor away from its file, into memory that returns to the system when freed."""
    require_room(size := tensor.numel() * dtype.itemsize)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=dtype).view(tensor.shape).copy_(tensor)


def _return_memory() -> None:
    gc.collect(1)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices.empty_cuda_cache()
    return_to_system()
