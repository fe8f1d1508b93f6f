"""Our own forward pass with its KV pool, on the fastest path that its ops have."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...backend import Routing
from ...engine.runner import Capacity, Span
from .. import device as devices
from ..ops import KvCache, KvShape, Ops
from ..page_tables import PageTables
from ..updates.hot_swap import WeightSource, same_values
from . import cuda_graphs, self_test
from .architecture import EMBEDDING, HEAD, Architecture
from .checkpoint import CheckpointReader
from .cpu_graphs import Capturer, CpuGraphs
from .forward import EagerForward, Forward
from .router import ChoiceReporter
from .transformer import Transformer

_log = logging.getLogger(__name__)


class LlamaModel:
    """A Llama-family model as the runner's `Model` and as the `WeightStore` for updates.

    Once `allocate` has run, it belongs to the engine's thread. Graphs contain the addresses of the
    weights and the KV pool, so they are captured again as soon as either has moved. An update on
    CUDA writes over the old weights, and keeps the graphs.
    """

    def __init__(self, architecture: Architecture, checkpoint: CheckpointReader, ops: Ops) -> None:
        self._architecture, self._ops = architecture, ops
        self._transformer = Transformer(architecture, checkpoint, ops)
        self._forward: Forward | None = None  # It is None while weights or KV are released.
        self._kv_cache: KvCache | None = None
        self._page_tables = PageTables(ops.device)
        shapes = architecture.tensor_shapes()
        self.shapes = {HEAD: shapes[EMBEDDING], **shapes}
        self.disk_shapes: dict[str, tuple[int, ...]] = {}  # Our names are those on disk.
        self.vocab_size = architecture.vocab_size
        self.token_bytes = architecture.kv_values * ops.dtype.itemsize
        self.router: ChoiceReporter | None = None
        if mixture := architecture.mixture:
            routing = Routing(architecture.layers, mixture.top_k, mixture.experts, mixture.layers)
            self.router = ChoiceReporter(routing)

    def allocate(self, capacity: Capacity, context_length: int, max_spans: int) -> int:
        """Make the KV pool and choose the forward path. Return the bytes that CUDA graphs take."""
        architecture, ops = self._architecture, self._ops
        self._kv_shape = KvShape(
            layers=architecture.layers,
            heads=architecture.heads,
            kv_heads=architecture.kv_heads,
            head_dim=architecture.head_dim,
            # CUDA graphs need a spare page for their padding rows.
            page_count=capacity.page_count + isinstance(ops, self_test.OptionalKernels),
            page_size=capacity.page_size,
        )
        positions = min(context_length, capacity.tokens)
        self._rope_table = architecture.rope.table(positions).to(ops.device)
        local = architecture.local_rope
        self._local_rope_table = local.table(positions).to(ops.device) if local else None
        self._speed_up: Callable[[EagerForward], Forward] = lambda eager: eager
        if isinstance(ops, Capturer):
            self._speed_up = partial(CpuGraphs, capturer=ops)
        self.allocate_kv()
        if not isinstance(ops, self_test.OptionalKernels):
            return 0

        def with_graphs(eager: EagerForward) -> Forward:
            if architecture.mixture:  # The host has to learn which rows go to each expert.
                return eager
            capture = cuda_graphs.CudaCapture(ops.device)
            return cuda_graphs.DecodeGraphs(
                eager, capture, capacity.page_count, max_spans, self.vocab_size
            )

        steps = self_test.build_steps(capacity, positions, self.vocab_size)
        before = self._reserved()
        eager = self._eager()
        with torch.inference_mode(), devices.selected(ops.device):
            make_fast = partial(with_graphs, eager)
            self._forward = self_test.checked(
                ops, make_fast, eager, steps, self.vocab_size, has_experts=self.router is not None
            )
        if self._forward is eager:
            return 0
        self._speed_up = with_graphs
        return max(self._reserved() - before, 0)

    def allocate_kv(self) -> None:
        self._forward = None
        self._kv_cache = self._ops.kv_cache(self._kv_shape)
        self._renew_forward()

    def free_kv(self) -> None:
        self._forward = self._kv_cache = None

    def load_folder(self, folder: Path) -> dict[str, Tensor]:
        checkpoint = CheckpointReader(folder, self._architecture, None)
        tensors = {name: checkpoint.read(name) for name in self.shapes if name in checkpoint}
        if HEAD in self.names():  # A tied checkpoint must also replace a separate head.
            tensors.setdefault(HEAD, tensors[EMBEDDING])
        return tensors

    @property
    def types(self) -> Mapping[str, torch.dtype]:
        return self._transformer.types

    def names(self) -> Collection[str]:
        return self._transformer.types.keys()

    def read_weight(self, name: str) -> Tensor:
        return self._transformer.read(name)

    def read_as_held(self, name: str) -> Tensor:
        return self._transformer.read_as_held(name)

    def read_updated(self, names: Iterable[str], update: Mapping[str, Tensor]) -> Iterable[Tensor]:
        return (update[name] if name in update else self.read_weight(name) for name in names)

    def settle_names(self, tensors: dict[str, Tensor]) -> Collection[str]:
        """Tie as a checkpoint does: either name will do, and two different tensors both count."""
        names = set(self.names())
        if self._architecture.tied_embeddings and HEAD in tensors:
            if EMBEDDING in tensors and same_values(tensors[EMBEDDING], tensors[HEAD]):
                del tensors[HEAD]
                names.discard(HEAD)
            elif EMBEDDING not in tensors and HEAD not in names:
                tensors[EMBEDDING] = tensors.pop(HEAD)
        return names | tensors.keys()

    def prepare_weights(self, source: WeightSource, names: Collection[str]) -> Callable[[], None]:
        install = self._transformer.prepare(source, is_tied=HEAD not in names)

        def replace() -> None:
            stays_in_place = install()
            if not (stays_in_place and isinstance(self._forward, cuda_graphs.DecodeGraphs)):
                self._renew_forward()

        return replace

    def drop_weights(self) -> None:
        self._forward = None
        self._transformer.drop()

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        self._cache.copy_pages(copies)

    def read_kv(self, slots: Tensor) -> Tensor:
        return self._cache.read(slots)

    def write_kv(self, slots: Tensor, rows: Tensor) -> None:
        self._cache.write(slots, rows)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        if self.router and self.router.listener:  # A graph does not keep the choices.
            chosen: list[Tensor] = []
            hidden = self._eager()(spans, chosen)
            self.router.report(spans, chosen)
            return hidden
        # Adapters load first, or a captured graph would repeat their loading.
        self._transformer.prepare_adapters(spans)
        assert self._forward is not None
        return self._forward(spans)

    def logits(self, hidden: Tensor) -> Tensor:
        if isinstance(self._forward, cuda_graphs.DecodeGraphs):
            return self._forward.logits(hidden)
        return self._transformer.logits(hidden)

    @property
    def _cache(self) -> KvCache:
        assert self._kv_cache is not None
        return self._kv_cache

    def _renew_forward(self) -> None:
        """Capture now, on the time of the call that moved the memory, and not on a request's."""
        self._forward = None  # This frees the old graphs first.
        if self._kv_cache is None or not self.names():
            return
        self._forward = self._eager()
        try:
            self._forward = self._speed_up(self._forward)
        except Exception as error:
            _log.debug("the capture raised", exc_info=True)
            _log.warning("cannot capture graphs again, so decoding is slower: %r", error)

    def _eager(self) -> EagerForward:
        page_size, tables = self._kv_shape.page_size, self._page_tables
        rope, local = self._rope_table, self._local_rope_table
        return EagerForward(self._transformer, self._cache, rope, page_size, tables, local)

    def _reserved(self) -> int:
        device = self._ops.device
        return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0
