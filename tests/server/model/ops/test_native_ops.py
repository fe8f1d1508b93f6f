"""Each native op against its torch op, on seeded odd shapes and every instruction set."""

import random

import pytest
import torch
from torch.testing import assert_close

from sglang_ref_server.model.ops import native
from tests.support import native_checks


@pytest.fixture(params=native.instruction_sets())
def instructions(request):
    return request.param


@pytest.fixture(params=range(12))
def chance(request):
    torch.manual_seed(request.param)
    return random.Random(request.param)


@pytest.fixture
def ops(instructions, chance):
    return native.NativeOps(instructions, threads=chance.choice([1, 2, 5]))


def test_the_server_prefers_the_kernels(tiny):
    assert tiny.deployment.backend["ops"] == f"native-{native.instruction_sets()[0]}"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_widens_exactly(instructions, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 256)
    table = native.NativeOps(instructions, threads=1).embedding(values)
    widened = table.lookup(torch.arange(256, dtype=torch.int32))
    assert_close(widened, values.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_linear_and_lookup(ops, chance, dtype):
    native_checks.linear_and_lookup(ops, chance, dtype)


def test_packed_q8_weights_give_the_bits_of_their_float32_copy(ops, chance):
    native_checks.packed_linear_and_lookup(ops, chance)


def test_norm_and_gate(ops, chance):
    native_checks.norm_and_gate(ops, chance)


def test_a_fused_norm_or_gate_has_the_bits_of_the_separate_op(ops, chance):
    native_checks.fused_products(ops, chance)


def test_gelu_scale_and_added_norm(ops, chance):
    native_checks.gelu_scale_and_added_norm(ops, chance)


@pytest.mark.thorough
def test_mixture_of_experts(ops, chance):
    native_checks.mixture_of_experts(ops, chance)


def test_log_softmax_and_top(ops, chance):
    native_checks.log_softmax_and_top(ops, chance)


def test_rotary_store_page_copies_and_attention(ops, chance):
    native_checks.rotary_store_page_copies_and_attention(ops, chance)


def test_attention_over_shared_pages_has_the_bits_of_each_span_alone(ops, chance):
    native_checks.attention_over_shared_pages(ops, chance)
