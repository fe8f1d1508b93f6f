"""The model on both CUDA back ends. tests/server/model runs the same checks on the CPU."""

from functools import partial

import pytest

from tests.support import parity, sampling
from tests.support.answers import ask
from tests.support.checkpoints import RECIPES, random_prompts
from tests.support.oracle import Oracle
from tests.support.scenarios import SCENARIOS

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def server(serve):
    with serve("tiny", dtype="float32") as server:
        yield server


@pytest.fixture(scope="module")
def oracle(server):
    return Oracle(server.deployment.tokenizer_folder)


@pytest.mark.parametrize(("name", "dtype"), [("llama", "float16"), ("qwen3", "bfloat16")])
def test_the_defaults_are_cuda_and_sglangs_type(serve, checkpoint, device, name, dtype):
    asked = {"cuda": "auto", "cpu": "cpu"}[device]
    with serve(checkpoint(name), device=asked, max_total_tokens=None) as server:
        backend = server.deployment.backend
        assert (backend["device"], backend["dtype"]) == (device, dtype)
        assert len(ask(server, sampling.PROMPT, 8).ids) == 8


@pytest.mark.parametrize("name", RECIPES)
def test_float32_answers_as_in_transformers(serve, checkpoint, name, record_property):
    record_property("error", parity.check_float32(serve, checkpoint(name)))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_float32_holds_however_the_engine_runs(serve, checkpoint, scenario):
    parity.check_float32(serve, checkpoint("qwen3-biases-window"), scenario)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["llama-biases", "mistral-window", "qwen2", "qwen3", "gemma3"])
def test_half_precision_errs_no_more_than_twice_transformers(
    serve, checkpoint, device, name, dtype, record_property
):
    record_property("ratio", parity.check_half_precision(serve, checkpoint(name), device, dtype))


def test_long_output_is_the_same_alone_in_a_batch_and_rescored(serve, checkpoint, record_property):
    start = partial(serve, checkpoint("qwen3"), dtype="float32")
    prompts = random_prompts(12, 1, 5, 17, 40, 64, 100, 130)
    record_property("error", parity.check_rescoring(start, prompts))


@pytest.mark.parametrize("name", sampling.DISTRIBUTIONS)
def test_frequencies_match_the_distribution_and_not_a_near_miss(server, oracle, name):
    sampling.check_frequencies(server, oracle, name)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_penalties_bias_and_bans_follow_their_formulas(server, oracle, temperature):
    sampling.check_adjustment(server, oracle, "all", temperature)
