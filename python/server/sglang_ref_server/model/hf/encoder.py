"""A runner for models that read a whole input at once, and pool or classify it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine.runner import Capacity, Outcome, Span, StepPlan
from ..device import shortage_as_memory_error
from ..transfer import to_floats, upload
from .pooling import Transform

_PAGE_SIZE = 16


def usable_positions(model: Any, stated: int) -> int:
    """Return the real context. RoBERTa and its kin count positions from past the padding id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return stated if padding is None else stated - int(padding) - 1


class EncoderRunner:
    """The `Runner` of a model that keeps no KV, on the engine's thread.

    `transforms` pool an input's hidden states into its vector. Without them the model is a
    classifier, and its scores are the vector.
    """

    def __init__(self, model: Any, transforms: Sequence[Transform] | None, tokens: int) -> None:
        self._model, self._transforms = model, transforms
        self._padding = getattr(model.config, "pad_token_id", None)
        self.capacity = Capacity(
            # These pages store nothing, and only bound the size of a step.
            page_count=-(-tokens // _PAGE_SIZE),
            page_size=_PAGE_SIZE,
            whole_prompts=True,
            weight_bytes=sum(parameter.nbytes for parameter in model.parameters()),
        )

    @torch.inference_mode()
    @shortage_as_memory_error()
    def run(self, plan: StepPlan) -> list[Outcome]:
        groups: dict[int, list[int]] = {}
        # A decoder's classifier finds each input's end by the padding token, so it needs one.
        alone = self._transforms is None and self._padding is None
        for index, span in enumerate(plan.spans):  # Padding at most doubles an input.
            groups.setdefault(index if alone else span.end.bit_length(), []).append(index)
        vectors: dict[int, Tensor] = {}
        for group in groups.values():
            vectors.update(zip(group, self._run([plan.spans[i] for i in group]), strict=True))
        return [Outcome((), to_floats(vectors[index])) for index in range(len(plan.spans))]

    def _run(self, spans: Sequence[Span]) -> list[Tensor]:
        width = max(span.end for span in spans)

        def padded(rows: Sequence[Sequence[int]], fill: int = 0) -> Tensor:
            full = [[*row, *[fill] * (width - len(row))] for row in rows]
            return upload(full, torch.int64, self._model.device)

        inputs = {
            "input_ids": padded([span.token_ids for span in spans], self._padding or 0),
            "attention_mask": padded([[1] * span.end for span in spans]),
        }
        if any(any(span.conditioning.segments) for span in spans):
            inputs["token_type_ids"] = padded([span.conditioning.segments for span in spans])
        output = self._model(**inputs)[0].float()
        if self._transforms is None:
            return list(output)
        vectors = [hidden[: span.end] for hidden, span in zip(output, spans, strict=True)]
        for transform in self._transforms:
            vectors = list(map(transform, vectors))
        return vectors
