"""How many prompt tokens a step computes on a GPU, if --chunked-prefill-size is not given."""

import dataclasses
import math

from ..engine.runner import Capacity

# This is SGLang's rule: a GPU with less than so many GiB takes so many tokens.
_CHUNKS = ((20, 2048), (60, 4096), (160, 8192), (math.inf, 16384))
# A token's activations in one layer take a quarter of this in a 70B Llama, in a half type.
_TOKEN_BYTES = 1 << 20


def with_long_chunks(capacity: Capacity, total_bytes: int) -> Capacity:
    """Take the GPU's chunk, halved until its activations fit beside the pool and the graphs."""
    tokens = next(tokens for gibibytes, tokens in _CHUNKS if total_bytes < gibibytes * 2**30)
    room = capacity.spare_bytes - capacity.graph_bytes
    while tokens > capacity.prefill_tokens and tokens * _TOKEN_BYTES > room:
        tokens //= 2
    return dataclasses.replace(capacity, prefill_tokens=tokens)
