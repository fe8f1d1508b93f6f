"""The back end's own launches, compiled for GPUs that are not here and never run."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from sglang_ref_server.engine.request import Sampling
from sglang_ref_server.engine.runner import Span
from sglang_ref_server.model.batch import build_batch
from sglang_ref_server.model.ops import KvShape
from sglang_ref_server.model.ops.cuda import TritonOps
from sglang_ref_server.model.page_tables import PageTables

pytestmark = pytest.mark.interop
KERNELS = {"_rms_norm", "_silu_gate", "_rotate_and_store", "_prefill", "_decode", "_merge_splits"}
KERNELS |= {"_draw"}
SHARED_BYTES = 99 * 1024  # The least that a GPU from sm_80 on gives a program.
# Heads, KV heads, head_dim, page size, whether queries and keys are normed.
SHAPES = {"8B": (32, 8, 128, 16, False), "odd": (7, 1, 20, 3, True), "wide": (8, 4, 256, 1, True)}
VOCABULARIES = {"8B": 128256, "odd": 259, "wide": 50257}


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch, tmp_path_factory):
    """Turns each launch into a compilation, and collects the distinct results."""
    absent_gpu = SimpleNamespace(
        get_current_device=lambda: f"absent sm_{request.param}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        assert f".target sm_{request.param}" in kernel.asm["ptx"]
        kernels[kernel.hash] = kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setattr(type(triton.runtime.driver), "active", absent_gpu)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels.values()


def launch_everything(dtype, shape, counts, window=None):
    heads, kv_heads, head_dim, page_size, qk_norm = SHAPES[shape]
    ops = TritonOps(torch.device("cpu"), getattr(torch, dtype))
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
    cache = ops.kv_cache(KvShape(layers=1, page_count=1, **sizes))

    def empty(*size):
        return torch.empty(size, dtype=ops.dtype)

    for step in (counts, [1] * len(counts)):
        spans = [Span([0] * count, 0, [0] * count, []) for count in step]
        batch = build_batch(spans, page_size, PageTables(ops.device))
        attention = cache.attention(batch, torch.empty(1, head_dim))
        norms = (empty(head_dim), empty(head_dim)) if qk_norm else None
        qkv = empty(sum(step), (heads + 2 * kv_heads) * head_dim)
        mixed = attention.attend(0, attention.rotate_and_store(0, qkv, norms, 1e-6), window)
        ops.silu_gate(ops.rms_norm(mixed, empty(heads * head_dim), 1e-6))
    rows = len(counts)
    ops.draw(torch.zeros(rows, VOCABULARIES[shape]), [Sampling()] * rows, [0.0] * rows)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("bfloat16", "8B"),
        pytest.param("float32", "8B", marks=pytest.mark.slow),
        pytest.param("float32", "odd", marks=pytest.mark.slow),
        pytest.param("float16", "odd", marks=pytest.mark.slow),
        pytest.param("bfloat16", "wide", marks=pytest.mark.slow),
    ],
)
def test_each_kernel_compiles_once_for_all_batches(compiled, dtype, shape):
    for counts, window in (([2], None), ([16] * 4, 1), ([3, 1, 40], 16), ([5] * 16, 2**40)):
        launch_everything(dtype, shape, counts, window)
    assert sorted(kernel.name for kernel in compiled) == sorted(KERNELS)
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES
        if kernel.name in ("_prefill", "_decode"):
            # Tensor cores for the half types, and none for float32, which they would round.
            assert ("mma." in kernel.asm["ptx"]) == (dtype != "float32")
