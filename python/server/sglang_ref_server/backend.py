"""What a back end gives when it loads a model. None of it needs torch to be named."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from .config import ServerConfig, StartupError
from .engine.conditioning import Adapter, Insert
from .engine.runner import Runner

Ids = tuple[int, ...]

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class InputError(Exception):
    """A caller's input does not suit the model. `part` is its name in `Images`, if it has one."""

    def __init__(self, problem: str, part: str = "") -> None:
        super().__init__(problem)
        self.part = part


class NoMemoryError(Exception):
    """The device or the disk has no room. Nothing has changed."""


class PeerError(Exception):
    """Another rank of a group failed, left or was late."""


@dataclass(frozen=True, slots=True)
class RawTensor:
    data: bytes | memoryview  # Little-endian, and as long as the shape calls for.
    shape: tuple[int, ...]
    dtype: str  # As torch names it.


@dataclass(frozen=True, slots=True, kw_only=True)
class Images:
    """Either preprocessed, for an expanded prompt, or as files, each with one token in it."""

    pixel_values: RawTensor | None = None
    tensors: Mapping[str, RawTensor] = field(default_factory=dict)
    files: Sequence[bytes] = ()
    token_id: int | None = None
    placeholders: Sequence[range] = ()


class ImageEncoder(Protocol):
    def __call__(
        self, prompt: Ids, images: Images, max_length: int
    ) -> tuple[Ids, tuple[Insert, ...]]:
        """The expanded prompt, and the vectors for its image tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ProfileOptions:
    folder: Path
    first_step: int
    steps: int | None
    cpu: bool
    gpu: bool
    memory: bool
    with_stack: bool
    record_shapes: bool
    by_stage: bool


class Profiler(Protocol):
    """Call it on the engine's thread. Both methods raise InputError, or say what they did."""

    def start(self, options: ProfileOptions) -> str: ...

    def stop(self) -> str: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupOptions:
    name: str
    host: str
    port: int
    rank: int
    world_size: int
    timeout_s: float


class Receiver(Protocol):
    def receive(self, tensors: Mapping[str, RawTensor]) -> None:
        """Fill each from rank 0's next broadcast. Raises PeerError."""

    def close(self) -> None: ...


class Weights(Protocol):
    """`stage*` and `join` are slow and suit any thread. The rest run on the engine's."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def stage(self, tensors: dict[str, RawTensor]) -> object:
        """Takes over tensors that have the model's names and shapes. The result is for `swap`."""

    def stage_folder(self, folder: Path) -> object: ...

    def join(self, options: GroupOptions) -> Receiver: ...

    def swap(self, staged: object) -> None: ...

    def read(self, name: str) -> RawTensor: ...

    def checksum(self) -> str: ...

    def release_weights(self) -> None: ...

    def restore_weights(self) -> None: ...

    def release_kv(self) -> None: ...

    def restore_kv(self) -> None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """The callables are slow, raise InputError, and may run beside the engine's thread."""

    generates: bool  # Otherwise it pools each input into one vector.
    vocab_size: int
    hidden_size: int
    labels: tuple[str, ...] = ()  # A classifier's.
    segment_count: int = 1
    load_adapter: Callable[[str, Path], Adapter] | None = None
    # From a name, PEFT's settings and its tensors.
    build_adapter: Callable[[str, Mapping[str, Any], Mapping[str, RawTensor]], Adapter] | None = (
        None
    )
    weights: Weights | None = None
    profiler: Profiler | None = None
    encode_images: ImageEncoder | None = None
    # Two texts to their token ids and segments.
    tokenize_pair: Callable[[str, str], tuple[Ids, Ids]] | None = None


@dataclass(frozen=True, slots=True)
class LoadedModel:
    runner: Runner
    capabilities: Capabilities
    context_length: int
    facts: Mapping[str, str]  # The device, the weights' type and the ops.


def choose_context(config: ServerConfig, positions: int) -> int:
    if (wanted := config.context_length or positions) > positions:
        raise StartupError(f"--context-length is {wanted}, but the model has {positions} positions")
    return wanted
