"""Real graphs, real synchronisations, and a GPU other than the first."""

import warnings
from unittest import mock

import pytest
import torch

from sglang_ref_server.model import runner
from tests.support import plans
from tests.support.answers import ask_together, request
from tests.support.checkpoints import VOCAB_SIZE, random_prompts
from tests.support.oracle import Oracle
from tests.support.parity import TIE
from tests.support.servers import serve

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_gpu")]
RECIPE = "qwen3-biases-window"


@pytest.mark.parametrize("gpu", ["cuda", "cuda:1"])
def test_decode_steps_replay_graphs_and_answer_as_transformers(checkpoint, gpu):
    if gpu == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("torch sees only one CUDA device")
    # One request ends in each step, so every batch size from 19 down is padded and replayed.
    prompts = random_prompts(*range(1, 20))
    requests = [request(prompt, 2 + index) for index, prompt in enumerate(prompts)]
    graph = torch.cuda.CUDAGraph
    with (
        serve(checkpoint(RECIPE), device=gpu, dtype="float32", max_total_tokens=4096) as server,
        mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay,
    ):
        assert server.deployment.backend["ops"] == "triton"
        answers = ask_together(server, requests)
    assert replay.call_count == len(prompts)
    oracle = Oracle(checkpoint(RECIPE))
    for answer in answers:
        oracle.check(answer, TIE)


@pytest.mark.parametrize("name", plans.PLANS)
def test_a_step_waits_once(checkpoint, name, monkeypatch):
    monkeypatch.setitem(runner._LOGITS_PER_PASS, "cuda", plans.PICKS_PER_PASS * VOCAB_SIZE)
    loaded = plans.load_model(checkpoint(RECIPE), device="cuda")
    assert loaded.facts["ops"] == "triton"
    loaded.runner.run(plans.PLANS[name])  # Libraries may wait on first use.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            loaded.runner.run(plans.PLANS[name])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    assert len(waits) == 1, [f"{each.filename}:{each.lineno}" for each in waits]
