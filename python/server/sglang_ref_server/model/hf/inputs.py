"""What a transformers model's layers are given for a group of spans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine.runner import Span
from ..inserts import apply_inserts, has_inserts, overlaps
from ..transfer import upload
from .decoder import Decoder
from .images.families import FAMILIES


def decoder_inputs(decoder: Decoder, spans: Sequence[Span], places: Tensor) -> dict[str, Any]:
    """Return the tokens, their positions and the mask.

    `places` has a row for each span, with the place in its sequence of each cached and new token.
    Padding is on the left, and its places are negative.
    """
    ids = upload([span.token_ids for span in spans], torch.int64, decoder.device)
    if family := FAMILIES.get(decoder.model.config.model_type):
        ids = family.embedded_ids(decoder.model.config, ids)
    inputs = {"input_ids": ids}
    if has_inserts(spans):
        vectors = decoder.model.get_input_embeddings()(ids)
        apply_inserts(vectors.view(-1, decoder.hidden_size), spans)
        inputs = {"inputs_embeds": vectors}
        if embeds_per_layer(decoder.model):
            inputs["per_layer_inputs"] = _per_layer_inputs(decoder, ids, spans)
    positions = places[:, -ids.shape[1] :]
    inputs |= {"attention_mask": (places >= 0).long(), "position_ids": positions}
    return family.adapt_inputs(decoder.model, inputs, spans, places) if family else inputs


def embeds_per_layer(model: Any) -> bool:
    """Whether each layer has embeddings of its own, which it looks up by the tokens' ids."""
    return bool(getattr(model.config.get_text_config(), "hidden_size_per_layer_input", 0))


def _per_layer_inputs(decoder: Decoder, ids: Tensor, spans: Sequence[Span]) -> Tensor:
    ids = ids.clone()
    for _, _, rows in overlaps(spans):  # An image's tokens count as padding, whatever their id.
        ids.view(-1)[rows] = decoder.layers.config.pad_token_id
    inputs: Tensor = decoder.layers.get_per_layer_inputs(ids, None)
    return inputs
