"""Attention masks under which the tokens of a whole insert see each other both ways."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ....engine.runner import Span
from ...inserts import overlaps

FULL, SLIDING = "full_attention", "sliding_attention"


def with_two_way_masks(
    model: Any,
    inputs: dict[str, Any],
    spans: Sequence[Span],
    places: Tensor,
    layer_types: Collection[str],
) -> dict[str, Any]:
    """Give each type of layer its mask, if the spans have whole inserts. Others stay causal."""
    whole = [each for each in overlaps(spans) if each[0].is_whole]
    if not whole:
        return inputs
    own = places[:, -len(spans[0].token_ids) :]
    # A token sees up to its own place, or to the last place of its insert.
    reach = own.flatten().clone()
    for insert, part, rows in whole:
        assert part == slice(0, insert.end - insert.start), "a pass has only part of an image"
        reach[rows] = insert.end - 1
    config, masks = model.config.get_text_config(), {}
    for layer_type in set(config.layer_types):
        keys, first = places, torch.zeros_like(own)
        if layer_type == SLIDING:  # The window bounds only the past, and so does the cache.
            behind = config.sliding_window - 1
            keys, first = places[:, -(behind + own.shape[1]) :], (own - behind).clamp(min=0)
        last = reach.view_as(own) if layer_type in layer_types else own
        keys = keys[:, None, None]
        mask = (first[:, None, :, None] <= keys) & (keys <= last[:, None, :, None])
        if config._attn_implementation == "eager":  # That adds its mask to the scores.
            mask = (~mask).to(model.dtype) * torch.finfo(model.dtype).min
        masks[layer_type] = mask
    return inputs | {"attention_mask": masks}
