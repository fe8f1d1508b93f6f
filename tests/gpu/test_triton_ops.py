"""The compiled kernels. server/model/cuda_emulated runs the same checks under the interpreter."""

import importlib

import pytest

pytestmark = pytest.mark.gpu
every_type = pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])


@pytest.fixture(scope="module")
def checks(real_gpu):
    """Imported late: a machine with no GPU may have no Triton either."""
    return importlib.import_module("tests.support.triton_checks")


@every_type
@pytest.mark.parametrize("width", [1, 50, 1027, 14336])
def test_norm_and_gate_match_torch(checks, dtype, width):
    checks.check_row_ops("cuda", dtype, width)


@every_type
def test_rotation_storing_and_attention_match_torch(checks, dtype):
    for case in checks.CASES.values():
        checks.check_attention("cuda", dtype, case)


@pytest.mark.parametrize("seed", range(16))
def test_attention_matches_torch_on_random_shapes(checks, seed):
    checks.check_attention("cuda", "bfloat16", checks.random_case(seed))


@pytest.mark.parametrize("spans", [((30000, 1),), ((9000, 1), (3, 1)), ((4000, 512), (700, 1))])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_attention_matches_torch_on_long_contexts(checks, dtype, spans):
    checks.check_attention("cuda", dtype, checks.Case(32, 8, 128, 16, spans))


@pytest.mark.parametrize("vocab", [2, 129, 9000])
def test_a_draw_inverts_the_kept_tokens_cumulative_distribution(checks, vocab):
    checks.check_draws("cuda", vocab)


def test_a_draw_matches_torch_on_a_real_vocabulary(checks):
    checks.check_draws_against_torch("cuda")


def test_a_draw_is_exact_at_the_edges(checks):
    checks.check_draw_edges("cuda")


@pytest.mark.parametrize("name", ["prefill", "decode"])
def test_offsets_pass_32_bits(checks, name):
    checks.check_large_offsets("cuda", name)
