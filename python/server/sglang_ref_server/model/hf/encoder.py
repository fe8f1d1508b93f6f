"""A runner for models that read a whole input at once, and pool or classify it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine.runner import Capacity, Outcome, Span, StepPlan
from ..device import shortage_as_memory_error
from ..transfer import to_floats, upload
from .native.substitution import weight_bytes
from .pooling import Transform
from .sentence_folder import Cut

_PAGE_SIZE = 16


def usable_positions(model: Any, stated: int) -> int:
    """Return the real context. RoBERTa and its kin count positions from past the padding id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return stated if padding is None else stated - int(padding) - 1


class EncoderRunner:
    """The `Runner` of a model that keeps no KV, on the engine's thread.

    `pool` makes an input's vector of its hidden states. Without it the model is a classifier, and
    its scores are the vector. `cut` shortens long inputs first.
    """

    def __init__(self, model: Any, pool: Transform | None, cut: Cut | None, tokens: int) -> None:
        self._model, self._pool, self._cut = model, pool, cut
        self._padding = getattr(model.config, "pad_token_id", None)
        self.capacity = Capacity(
            # These pages store nothing, and only bound the size of a step.
            page_count=-(-tokens // _PAGE_SIZE),
            page_size=_PAGE_SIZE,
            whole_prompts=True,
            weight_bytes=weight_bytes(model),
        )

    def read_pages(self, page_ids: Sequence[int]) -> bytes:
        return b""  # These pages store nothing.

    @torch.inference_mode()
    @shortage_as_memory_error()
    def run(self, plan: StepPlan) -> list[Outcome]:
        groups: dict[int, list[int]] = {}
        # A decoder's classifier finds each input's end by the padding token, so it needs one.
        alone = self._pool is None and self._padding is None
        for index, span in enumerate(plan.spans):  # Padding at most doubles an input.
            groups.setdefault(index if alone else span.end.bit_length(), []).append(index)
        vectors: dict[int, Tensor] = {}
        for group in groups.values():
            vectors.update(zip(group, self._run([plan.spans[i] for i in group]), strict=True))
        return [Outcome((), to_floats(vectors[index])) for index in range(len(plan.spans))]

    def _run(self, spans: Sequence[Span]) -> list[Tensor]:
        ids: list[Sequence[int]] = [span.token_ids for span in spans]
        segments: list[Sequence[int]] = [span.conditioning.segments for span in spans]
        if self._cut:
            places = list(map(self._cut, ids))
            ids, segments = _select(ids, places), _select(segments, places)
        width = max(map(len, ids))

        def padded(rows: Sequence[Sequence[int]], fill: int = 0) -> Tensor:
            full = [[*row, *[fill] * (width - len(row))] for row in rows]
            return upload(full, torch.int64, self._model.device)

        inputs = {
            "input_ids": padded(ids, self._padding or 0),
            "attention_mask": padded([[1] * len(row) for row in ids]),
        }
        if any(map(any, segments)):
            inputs["token_type_ids"] = padded(segments)
        output = self._model(**inputs)[0].float()
        if self._pool is None:
            return list(output)
        return [self._pool(hidden[: len(row)]) for hidden, row in zip(output, ids, strict=True)]


def _select(rows: list[Sequence[int]], places: list[Sequence[int]]) -> list[Sequence[int]]:
    return [[row[i] for i in kept] if row else row for row, kept in zip(rows, places, strict=True)]
