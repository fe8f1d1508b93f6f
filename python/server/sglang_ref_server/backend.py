"""The interface between the server and a back end (`model` or `sim`). It imports no torch."""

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
    """A caller's input does not suit the model. `part` names the field of `Images`, if any."""

    def __init__(self, problem: str, part: str = "") -> None:
        super().__init__(problem)
        self.part = part


class NoMemoryError(Exception):
    """The device or the disk has no room. Nothing has changed."""


class PeerError(Exception):
    """Another rank of a group failed, left or was late."""


@dataclass(frozen=True, slots=True)
class RawTensor:
    """A tensor as plain bytes, which code without torch can pass around."""

    data: bytes | memoryview  # The bytes are little-endian, and as many as the shape calls for.
    shape: tuple[int, ...]
    dtype: str  # This is torch's name for the type, such as "bfloat16".


@dataclass(frozen=True, slots=True, kw_only=True)
class Images:
    """A request's images, in one of two forms.

    Preprocessed `pixel_values` go with a prompt whose image tokens are already expanded. `files` go
    with a prompt that has one image token for each file.
    """

    pixel_values: RawTensor | None = None
    tensors: Mapping[str, RawTensor] = field(default_factory=dict)
    files: Sequence[bytes] = ()
    token_id: int | None = None
    placeholders: Sequence[range] = ()


class ImageEncoder(Protocol):
    def __call__(
        self, prompt: Ids, images: Images, max_length: int
    ) -> tuple[Ids, tuple[Insert, ...]]:
        """Return the expanded prompt, and the vectors for its image tokens."""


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
    by_stage: bool  # If set, prefill and decode steps go to separate traces.


class Profiler(Protocol):
    """Traces steps. Call it on the engine's thread.

    Both methods return a message that says what they did, or raise InputError.
    """

    def start(self, options: ProfileOptions) -> str: ...

    def stop(self) -> str: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupOptions:
    """How to join a trainer's torch.distributed group."""

    name: str
    host: str
    port: int
    rank: int
    world_size: int
    timeout_s: float


class Receiver(Protocol):
    """This server's rank in a trainer's group."""

    def receive(self, tensors: Mapping[str, RawTensor]) -> None:
        """Fill each tensor from rank 0's next broadcast. Raises PeerError."""

    def close(self) -> None: ...


class Weights(Protocol):
    """Reads, replaces and releases a served model's weights, and releases its KV pool.

    `stage`, `stage_folder` and `join` are slow, and any thread may call them. The other methods run
    on the engine's thread, between two steps.
    """

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def stage(self, tensors: dict[str, RawTensor]) -> object:
        """Check and take over tensors with the model's names and shapes, for a later `swap`."""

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
    """What a loaded model can do. None means that it lacks the feature.

    The callables are slow, raise InputError, and may run beside the engine's thread.
    """

    generates: bool  # A model that does not generate pools each input into one vector.
    vocab_size: int
    hidden_size: int
    labels: tuple[str, ...] = ()  # Only a classifier has labels.
    segment_count: int = 1
    load_adapter: Callable[[str, Path], Adapter] | None = None
    # This builds an adapter from a name, PEFT's settings and the adapter's tensors.
    build_adapter: Callable[[str, Mapping[str, Any], Mapping[str, RawTensor]], Adapter] | None = (
        None
    )
    weights: Weights | None = None
    profiler: Profiler | None = None
    encode_images: ImageEncoder | None = None
    # This turns two texts into their token ids and segments.
    tokenize_pair: Callable[[str, str], tuple[Ids, Ids]] | None = None


@dataclass(frozen=True, slots=True)
class LoadedModel:
    runner: Runner
    capabilities: Capabilities
    context_length: int
    facts: Mapping[str, str]  # They name the device, the weights' type and the ops.


def choose_context(config: ServerConfig, positions: int) -> int:
    if (wanted := config.context_length or positions) > positions:
        raise StartupError(f"--context-length is {wanted}, but the model has {positions} positions")
    return wanted
