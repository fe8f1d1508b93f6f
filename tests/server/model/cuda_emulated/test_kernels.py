"""The kernels under Triton's interpreter, which has no bfloat16 arithmetic."""

import pytest

from sglang_ref_server.model.ops.cuda.decode import count_splits
from tests.support import triton_checks as checks

TYPES = ["float32", "float16"]


@pytest.mark.interop
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("width", [1, 50, 1027])
def test_norm_and_gate_match_torch(interpreted, dtype, width):
    interpreted(checks.check_row_ops, "cpu", dtype, width)


@pytest.mark.interop
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", checks.CASES)
def test_rotation_storing_and_attention_match_torch(interpreted, dtype, name):
    interpreted(checks.check_attention, "cpu", dtype, checks.CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_attention_matches_torch_on_random_shapes(interpreted, seed):
    interpreted(checks.check_attention, "cpu", TYPES[seed % 2], checks.random_case(seed))


@pytest.mark.interop
@pytest.mark.parametrize("name", ["prefill", "decode"])
def test_offsets_pass_32_bits(interpreted, name):
    # The pool takes 4 GiB of addresses, but memory only where it is touched.
    interpreted(checks.check_large_offsets, "cpu", name)


@pytest.mark.interop
@pytest.mark.parametrize("vocab", [2, 129, 9000])
def test_a_draw_inverts_the_kept_tokens_cumulative_distribution(interpreted, vocab):
    interpreted(checks.check_draws, "cpu", vocab)


@pytest.mark.interop
def test_a_draw_matches_torch_on_a_real_vocabulary(interpreted):
    interpreted(checks.check_draws_against_torch, "cpu")


@pytest.mark.interop
def test_a_draw_is_exact_at_the_edges(interpreted):
    interpreted(checks.check_draw_edges, "cpu")


@pytest.mark.parametrize("kv_heads", [4, 8, 32])
def test_one_stream_has_a_program_for_every_processor(kv_heads):
    assert kv_heads * count_splits(1, kv_heads, processors=132) >= 132
