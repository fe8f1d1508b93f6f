"""Reports the experts that our own forward pass chooses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...backend import Routing
from ...engine.runner import Span


@dataclass(slots=True)
class ChoiceReporter:
    """The `Router` of a `LlamaModel`, on the engine's thread."""

    routing: Routing
    listener: Callable[[Span, Any], None] | None = None

    def report(self, spans: Sequence[Span], chosen: list[Tensor]) -> None:
        """`chosen` has [tokens, top_k] for each sparse layer."""
        assert self.listener is not None
        ids, start = torch.stack(chosen, dim=1).cpu().numpy(), 0
        for span in spans:
            self.listener(span, ids[start : (start := start + len(span.token_ids))])
