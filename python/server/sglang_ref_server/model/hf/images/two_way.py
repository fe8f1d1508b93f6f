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
    *,
    past_window: bool = False,
) -> dict[str, Any]:
    """Give each type of layer its mask, if the spans have whole inserts.

    Only the given types attend both ways. A sliding window still hides an insert's earlier tokens,
    unless `past_window` is set.
    """
    whole = [each for each in overlaps(spans) if each[0].is_whole]
    if not whole:
        return inputs
    own = places[:, -len(spans[0].token_ids) :].contiguous()
    starts, lasts = own.clone(), own.clone()  # These bound each token's insert, or the token.
    for insert, part, rows in whole:
        assert part == slice(0, insert.end - insert.start), "a pass has only part of an image"
        starts.view(-1)[rows], lasts.view(-1)[rows] = insert.start, insert.end - 1
    config, masks = model.config.get_text_config(), {}
    for layer_type in set(config.layer_types):
        keys, first = places, torch.zeros_like(own)
        if layer_type == SLIDING:  # The cache gives such a layer no keys from before its window.
            behind = config.sliding_window - 1
            keys, first = places[:, -(behind + own.shape[1]) :], (own - behind).clamp(min=0)
            first = first.minimum(starts) if past_window else first
        keys, last = keys[:, None, None], lasts if layer_type in layer_types else own
        mask = (first[:, None, :, None] <= keys) & (keys <= last[:, None, :, None])
        if config._attn_implementation == "eager":  # That adds its mask to the scores.
            mask = (~mask).to(model.dtype) * torch.finfo(model.dtype).min
        masks[layer_type] = mask
    return inputs | {"attention_mask": masks}
