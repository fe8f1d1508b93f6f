"""The interface between the server and a back end (`model` or `sim`). It imports no torch."""

from array import array
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from .config import ServerConfig, StartupError
from .engine.conditioning import Adapter, Grid
from .engine.runner import Runner, Span

Ids = tuple[int, ...]
# An image may get a moment of a thread, about a second of one, or a child process.
Effort = Literal["light", "medium", "heavy"]

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
LONG_TEXT_CHARS = 1 << 16  # A longer text is tokenized in a child process.


class InputError(Exception):
    """A caller's input does not suit the model. `part` is "tensors" if those are at fault."""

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


class HeavyImageError(Exception):
    """An image file needs more time or memory than its `Effort` allows."""


@dataclass(frozen=True, slots=True)
class EncodedTile:
    values: "array[float]"  # Each token has a row, as in an `Insert`.
    tokens: int
    grid: Grid | None  # A tile with a grid is a whole image, and needs an `Insert` of its own.


class ImageEncoder(Protocol):
    """Turns images into tiles, and tiles into vectors. Any thread may call it.

    The text of an InputError about a file or a tile continues a sentence that names the image.
    """

    @property
    def token_id(self) -> int:
        """The token at each place that takes one of an image's vectors."""

    @property
    def marker_id(self) -> int:
        """The one token that stands for an image in a prompt that is not expanded."""

    @property
    def is_two_way(self) -> bool:
        """Whether neighbouring image tokens see each other both ways."""

    def join(self, pieces: Sequence[Ids]) -> Ids:
        """Make one prompt of the tokens of texts and of the images between them."""

    def least_tokens(self, file: bytes | None) -> int:
        """Tell cheaply how many tokens this image, or any image, takes at least."""

    def preprocess(
        self, file: bytes, most_tokens: int, *, like_vllm: bool, effort: Effort
    ) -> tuple[Ids, Sequence[Any]]:
        """Return the tokens that stand for an image, and its tiles unless those are too many.

        Raises HeavyImageError if the file needs a greater effort.
        """

    def split(
        self, pixel_values: RawTensor, tensors: Mapping[str, RawTensor], places: int
    ) -> Sequence[Any]:
        """Return the tiles of images that the caller has preprocessed, for this many tokens."""

    def encode(self, tile: Any) -> EncodedTile:
        """Return a tile's vectors. Raises NoMemoryError while the weights are released."""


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

    `start` and `stop` return a message that says what they did, or raise InputError.
    """

    def start(self, options: ProfileOptions) -> str: ...

    def stop(self) -> str: ...

    def tend(self) -> bool:
        """Keep the profile within its bounds while no step runs. Return whether it goes on."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GroupOptions:
    """How to join a trainer's torch.distributed group."""

    name: str
    host: str
    port: int
    rank: int
    world_size: int
    timeout_s: float
    backend: str  # This is "gloo", or "nccl" if the model is on a GPU.


class Receiver(Protocol):
    """This server's rank in a trainer's group. Its methods block, and raise PeerError."""

    def expect(self, tensors: Iterable[tuple[str, tuple[int, ...]]], is_flat: bool) -> None:
        """State the types and shapes of rank 0's next tensors, and wait for the first.

        Each has a broadcast of its own, unless `is_flat` says that one has the bytes of them all.
        """

    def receive(self, tensors: Iterable[RawTensor], count: Callable[[int], None]) -> None:
        """Fill the expected tensors in order, and give `count` the size of each."""

    def close(self) -> None: ...


class StagedWeights(Protocol):
    def clear(self) -> None:
        """Drop the tensors that no swap has taken."""


class Swap(NamedTuple):
    """New weights that have all the memory that they need. No step may run before `commit`."""

    commit: Callable[[], None]
    checksum: str  # This is what `checksum` will return after the commit, if it was asked for.


class Weights(Protocol):
    """Reads, replaces and releases a served model's weights, and releases its KV pool.

    `stage`, `stage_folder` and `join` are slow, and any thread may call them. The other methods run
    on the engine's thread, between two steps. A NoMemoryError means that nothing has changed.
    """

    @property
    def keeps_tensors(self) -> bool:
        """If not, it takes tensors of any name and shape, and only `checksum` tells of them."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    @property
    def disk_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The other names and shapes that may be given or read, such as a single expert's."""

    def stage(self, tensors: dict[str, RawTensor]) -> StagedWeights:
        """Check and take over tensors with the model's names and shapes, for a later swap."""

    def stage_folder(self, folder: Path) -> StagedWeights: ...

    def join(self, options: GroupOptions) -> Receiver: ...

    def prepare_swap(self, staged: StagedWeights, *, with_checksum: bool) -> Swap:
        """Do all that can be refused or can run out of memory, and leave the model as it is."""

    def read(self, name: str) -> RawTensor: ...

    def read_rows(self, name: str, rows: int) -> RawTensor:
        """Return the first rows of a weight as float32."""

    def checksum(self) -> str: ...

    def digests(self, names: Collection[str], *, as_stored: bool) -> dict[str, str]:
        """Return the SHA-256 of each of these that is stored, as float32 unless `as_stored`."""

    def release_weights(self) -> None: ...

    def restore_weights(self) -> None: ...

    def release_kv(self) -> None: ...

    def restore_kv(self) -> None: ...


class Routing(NamedTuple):
    """The sizes of a mixture of experts. `layers` counts those without experts too."""

    layers: int
    top_k: int
    experts: int
    sparse_layers: tuple[int, ...]  # These layers have experts.


class Router(Protocol):
    """Tells which experts a runner's model chooses, on the engine's thread.

    While there is a `listener`, it gets each computed token once, in a span or a piece of one, with
    a numpy array of integers, [tokens, sparse layers, top_k].
    """

    routing: Routing
    listener: Callable[[Span, Any], None] | None


class ExpertRecord(Protocol):
    """Counts each expert's tokens, step by step. Call it on the engine's thread."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def take(self) -> Callable[[Path], None]:
        """Empty the record, and return a function with which any thread writes it to a file."""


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
    routing: Routing | None = None  # If set, requests may ask for their routed experts.
    expert_record: ExpertRecord | None = None
    images: ImageEncoder | None = None
    takes_embeddings: bool = True  # Some models' layers need each token's id too.
    why_no_images: str = ""  # This is set if the model has a vision tower that is not served.
    # This turns two texts into their token ids and segments.
    tokenize_pair: Callable[[str, str], tuple[Ids, Ids]] | None = None


@dataclass(frozen=True, slots=True)
class LoadedModel:
    runner: Runner
    capabilities: Capabilities
    context_length: int
    facts: Mapping[str, str]  # They name the device, the weights' type and the ops.
    hardware: str = ""  # This is the kind of device, as far as that decides the rounding.
    router: Router | None = None  # A back end looks for it only for `config.experts_flag`.


def choose_context(config: ServerConfig, positions: int) -> int:
    if (wanted := config.context_length or positions) > positions:
        raise StartupError(f"--context-length is {wanted}, but the model has {positions} positions")
    return wanted
