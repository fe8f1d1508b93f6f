"""The kernels against torch on generated shapes. test_kernels.py runs this under the sanitizer."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_ref_server.engine.request import Sampling
from sglang_ref_server.model.ops import native
from sglang_ref_server.model.ops.native import attention, memory
from tests.support import native_checks as compare


@pytest.fixture(params=native.instruction_sets())
def instructions(request, monkeypatch):
    assert "sglang_ref_server" not in native.ops._kernels.__file__, "this is the usual build"

    # The sanitizer guards the ends of heap blocks, but not of mapped memory.
    def from_heap(size, **_):
        return torch.zeros(size, dtype=torch.uint8)

    monkeypatch.setattr(attention, "reserve", from_heap)
    monkeypatch.setattr(memory.Arena, "take", staticmethod(from_heap))
    torch.set_num_threads(1)
    return request.param


def draws_stay_within_top_k(ops, chance):
    rows, width = chance.choice(compare.SIZES), chance.choice(compare.SIZES)
    logprobs = (torch.randn(rows, width) * 5).log_softmax(-1)
    top_k = chance.randint(1, width)
    sampling = Sampling(top_k=top_k, top_p=chance.choice([1.0, 0.5]), min_p=chance.random() / 2)
    uniforms = chance.choices([0.0, chance.random(), 1 - 2**-53], k=rows)
    drawn = logprobs.gather(1, ops.draw(logprobs, [sampling] * rows, uniforms)[:, None])
    assert (drawn >= logprobs.topk(top_k).values[:, -1:]).all()


def linear(ops, chance):
    dtype = chance.choice([torch.float32, torch.float16, torch.bfloat16])
    compare.linear_and_lookup(ops, chance, dtype)


@pytest.mark.parametrize(
    "check",
    [
        linear,
        compare.packed_linear_and_lookup,
        draws_stay_within_top_k,
        compare.norm_and_gate,
        compare.fused_products,
        compare.gelu_scale_and_added_norm,
        compare.mixture_of_experts,
        compare.log_softmax_and_top,
        compare.rotary_store_page_copies_and_attention,
        compare.attention_over_shared_pages,
        compare.one_tokens_attention,
        compare.one_tokens_convolution,
        compare.products_that_read_ahead,
    ],
)
@settings(max_examples=8)
@given(
    sizes=st.lists(st.integers(1, 140), min_size=2, max_size=4),
    threads=st.integers(1, 3),
    seed=st.integers(0, 2**32),
)
def test_a_kernel_agrees_with_torch(instructions, check, sizes, threads, seed):
    torch.manual_seed(seed)
    # Among millions of values, a few round further apart than the fixed seeds' do.
    with mock.patch.multiple(compare, SIZES=sizes, CLOSE={"atol": 2e-4, "rtol": 2e-4}):
        check(native.NativeOps(instructions, threads), random.Random(seed))
