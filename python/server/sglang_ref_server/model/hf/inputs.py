"""What a transformers model's layers are given for a group of spans."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...engine.runner import Span
from ..inserts import apply_inserts, has_inserts
from ..transfer import upload
from .decoder import Decoder
from .images.families import FAMILIES


def decoder_inputs(decoder: Decoder, spans: Sequence[Span], places: Tensor) -> dict[str, Any]:
    """Return the tokens, their positions and the mask.

    `places` has a row for each span, with the place in its sequence of each cached and new token.
    Padding is on the left, and its places are negative.
    """
    ids = upload([span.token_ids for span in spans], torch.int64, decoder.device)
    inputs = {"input_ids": ids}
    if has_inserts(spans):
        vectors = decoder.model.get_input_embeddings()(ids)
        apply_inserts(vectors.view(-1, decoder.hidden_size), spans)
        inputs = {"inputs_embeds": vectors}
    positions = places[:, -ids.shape[1] :]
    inputs |= {"attention_mask": (places >= 0).long(), "position_ids": positions}
    family = FAMILIES.get(decoder.model.config.model_type)
    return family.adapt_inputs(decoder.model, inputs, spans, places) if family else inputs
