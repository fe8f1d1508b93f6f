"""The prefill chunk that is used when the flag is not given."""

import pytest

from sglang_ref_server.engine.runner import Capacity
from sglang_ref_server.model.prefill_chunk import with_long_chunks

GIB = 2**30


@pytest.mark.parametrize(
    ("total", "spare", "tokens"),
    [
        (19.9, 99, 2048),
        (20, 99, 4096),
        (59.9, 99, 4096),
        (60, 99, 8192),
        (159.9, 99, 8192),
        (160, 99, 16384),
        (80, 9, 8192),
        (80, 8.9, 4096),
        (80, 0, 512),
    ],
)
def test_a_gpu_takes_the_chunk_of_sglang_if_its_activations_fit(total, spare, tokens):
    capacity = Capacity(page_count=1, page_size=1, graph_bytes=GIB, spare_bytes=int(spare * GIB))
    assert with_long_chunks(capacity, int(total * GIB)).prefill_tokens == tokens
