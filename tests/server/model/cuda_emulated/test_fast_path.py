"""Choosing the fast path, checking it at start, and serving with it or without it."""

import math
import sys

import pytest
import torch

from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.engine.runner import Capacity
from sglang_ref_server.model import device as devices
from sglang_ref_server.model.llama import self_test
from sglang_ref_server.model.llama.forward import EagerForward
from sglang_ref_server.model.ops.cuda import TritonOps
from sglang_ref_server.model.ops.torch_ops import TorchOps
from tests.server.model.cuda_emulated import server_checks
from tests.support import plans
from tests.support.checkpoints import random_prompts
from tests.support.oracle import Oracle
from tests.support.parity import TIE


@pytest.mark.interop
@pytest.mark.parametrize(
    "name",
    [
        "qwen3-biases-window",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("gemma3", "qwen3-moe")),
    ],
)
def test_kernels_and_graphs_answer_as_transformers(interpreted, checkpoint, name):
    folder = checkpoint(name)
    # They end one by one, so decoding passes through three buckets.
    prompts, tokens = random_prompts(7, 1, 4), (4, 3, 2)
    ops, warnings, answers = interpreted(server_checks.answer, folder, prompts, tokens)
    assert (ops, warnings) == ("triton", [])
    assert tuple(len(answer.ids) for answer in answers) == tokens
    oracle = Oracle(folder)
    for answer in answers:
        oracle.check(answer, TIE)


@pytest.mark.interop
@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("a kernel raises", "raised RuntimeError (no such instruction)"),
        ("the capture raises", "raised RuntimeError"),
        ("prefill errs", "differs from the torch ops by 0."),
        ("the draw errs", "draws other tokens"),
        pytest.param("decode gives NaN", "by nan", marks=pytest.mark.slow),
        pytest.param("a replay errs", "differs from the torch ops", marks=pytest.mark.slow),
    ],
)
def test_a_faulty_fast_path_gives_way_to_the_torch_ops(interpreted, checkpoint, fault, warning):
    folder = checkpoint("qwen3-biases-window")
    prompts = random_prompts(5)
    ops, (logged,), (answer,) = interpreted(server_checks.answer, folder, prompts, [4], fault)
    assert ops == "torch"
    assert warning in logged
    Oracle(folder).check(answer, TIE)


class Switched(TorchOps):
    is_on = True

    def use_kernels(self, enabled):
        self.is_on = enabled


@pytest.mark.parametrize(
    ("sizes", "rows", "factor", "passes"),
    [
        pytest.param({92, 1}, slice(-2, None), -1, True, id="a few tokens"),
        pytest.param({92}, slice(40), -1, False, id="many of a prompt"),
        pytest.param({3, 2, 1}, slice(None), -1, False, id="the decode steps"),
        pytest.param({1}, slice(None), math.nan, False, id="one NaN"),
    ],
)
def test_a_few_tokens_of_a_mixture_may_go_to_other_experts(
    checkpoint, monkeypatch, sizes, rows, factor, passes
):
    ops, run = Switched(torch.device("cpu"), torch.float16), EagerForward.__call__

    def erring(forward, spans):
        hidden = run(forward, spans)
        if ops.is_on and len(hidden) in sizes:
            hidden[rows] *= factor
        return hidden

    monkeypatch.setattr(EagerForward, "__call__", erring)
    monkeypatch.setattr(devices, "choose_ops", lambda *_: ops)
    plans.load_model(checkpoint("qwen3-moe"), device="cpu", context_length=128)
    assert ops.is_on == passes


def test_a_spoilt_device_stops_the_start():
    def spoilt(*_):
        raise RuntimeError("illegal memory access")

    ops = TritonOps(torch.device("cpu"), torch.float32)
    with pytest.raises(StartupError, match=r"illegal memory access.*try --ops torch"):
        self_test.checked(ops, spoilt, spoilt, [[]], 5)


@pytest.mark.parametrize("page_count", [1, 2, 7, 1000])
@pytest.mark.parametrize("page_size", [1, 3, 16])
@pytest.mark.parametrize("max_length", [2, 9, 4096])
def test_the_self_test_fits_any_pool_and_context(page_count, page_size, max_length):
    steps = self_test.build_steps(
        Capacity(page_count=page_count, page_size=page_size), max_length, 5
    )
    assert steps
    written = set()
    for span in (span for step in steps for span in step):
        assert span.end <= max_length
        assert all(0 <= page < page_count for page in span.page_ids)
        slots = [(span.page_ids[i // page_size], i % page_size) for i in range(span.end)]
        assert written.issuperset(slots[: span.start])
        assert written.isdisjoint(slots[span.start :])
        written.update(slots)


def chosen_ops(name):
    config = ServerConfig(model_path="tiny", ops=name, threads=torch.get_num_threads())
    return devices.choose_ops(config, torch.device("cuda"), torch.bfloat16).name


def test_cuda_prefers_triton():
    assert [chosen_ops("auto"), chosen_ops("torch")] == ["triton", "torch"]


def test_cuda_runs_without_triton(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "sglang_ref_server.model.ops.cuda", None)
    assert chosen_ops("auto") == "torch"
    assert "Triton kernels cannot be loaded" in caplog.text
    with pytest.raises(StartupError, match="there is only torch"):
        chosen_ops("triton")
