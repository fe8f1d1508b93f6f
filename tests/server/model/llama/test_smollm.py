"""A trained model against transformers in float32."""

from functools import partial

import pytest
from transformers import AutoTokenizer

from tests.support import parity
from tests.support.checkpoints import hub_folder
from tests.support.hub import SMOLLM
from tests.support.oracle import Oracle
from tests.support.scenarios import SCENARIOS

pytestmark = pytest.mark.interop
TEXTS = [
    "The capital of France is Paris, and the capital of Japan is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "<|im_start|>user\nExplain why the sky is blue, in words that a child of six would "
    "understand.<|im_end|>\n<|im_start|>assistant\n",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8, 13, 21,",
    "Übersetze ins Englische: „Der Zug fährt um acht Uhr ab.“ 🚆\n",
    '{"name": "Ada", "languages": ["English", "French"], "born":',
    "Q: A farmer has 17 sheep and buys 5 more. How many has she now?\nA:",
    "Water boils at a lower temperature on a mountain because",
    "The committee met on Monday to discuss the new bridge. Its engineers reported that the river "
    "bed is softer than the first survey had found, so the piers must go deeper, which adds a "
    "year to the work and a fifth to its cost. Two members wanted a ferry instead. The chair "
    "replied that a ferry cannot run in winter, when the town most needs a crossing. In summary,",
]


@pytest.fixture(scope="module")
def folder():
    return hub_folder(SMOLLM)  # Given a folder, transformers asks the hub nothing.


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="module")
def prompts(folder):
    return AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    ("count", "tokens"), [(3, 12), pytest.param(10, 64, marks=pytest.mark.slow)]
)
def test_greedy_ids_and_logprobs_are_those_of_transformers(
    serve, oracle, prompts, scenario, count, tokens, record_property
):
    answers = scenario(partial(serve, SMOLLM), prompts[:count], tokens)
    record_property("error", max(map(oracle.check, answers)))


@pytest.mark.slow
def test_long_output_is_the_same_alone_in_a_batch_and_rescored(serve, prompts, record_property):
    record_property("error", parity.check_rescoring(partial(serve, SMOLLM), prompts[2:]))
