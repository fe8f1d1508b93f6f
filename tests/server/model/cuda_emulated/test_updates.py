"""Graphs through updates and releases, with the stand-in for a capture."""

import pytest

from tests.server.model.cuda_emulated.server_checks import on_cuda_path
from tests.support import graph_checks

pytestmark = pytest.mark.interop


@pytest.mark.parametrize("name", ["qwen3-biases-window", "qwen2"])
def test_graphs_survive_an_update_and_return_with_the_memory(interpreted, checkpoint, name):
    interpreted(on_cuda_path, graph_checks.check_update_and_release, checkpoint(name))


def test_graphs_follow_a_head_that_is_no_longer_tied(interpreted, checkpoint):
    interpreted(on_cuda_path, graph_checks.check_untying_the_head, checkpoint("qwen2"))


def test_a_failed_capture_leaves_the_model_running_without_graphs(interpreted, checkpoint):
    interpreted(on_cuda_path, graph_checks.check_failed_capture, checkpoint("qwen2"))
