"""Real graphs through updates and releases. server/model/cuda_emulated runs the same checks."""

import pytest

from tests.support import graph_checks, plans

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]


@pytest.mark.parametrize("name", ["qwen3-biases-window", "qwen2"])
def test_graphs_survive_an_update_and_return_with_the_memory(checkpoint, name):
    graph_checks.check_update_and_release(checkpoint(name), "cuda")


def test_graphs_follow_a_head_that_is_no_longer_tied(checkpoint):
    graph_checks.check_untying_the_head(checkpoint("qwen2"), "cuda")


def test_a_failed_capture_leaves_the_model_running_without_graphs(checkpoint):
    graph_checks.check_failed_capture(checkpoint("qwen2"), "cuda")


def test_the_default_prefill_chunk_is_longer_than_on_the_cpu(checkpoint):
    model = plans.load_model(checkpoint("qwen3"), device="cuda")
    assert model.runner.capacity.prefill_tokens >= 2048
