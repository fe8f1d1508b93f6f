"""KV that one worker computed, read from the GPU and written into another worker's pool."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.answers import ask
from tests.support.checkpoints import random_prompts
from tests.support.oracle import Oracle, largest_error
from tests.support.parity import TIE

pytestmark = pytest.mark.gpu
(PROMPT,) = random_prompts(70)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_decode_worker_goes_on_from_a_prefill_workers_kv(model, dtype):
    folder, serve = model
    first = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
    with (
        serve(folder, dtype=dtype, chunked_prefill_size=24, **first) as prefill,
        serve(folder, dtype=dtype, page_size=5, disaggregation_mode="decode") as decode,
        ThreadPoolExecutor() as threads,
    ):
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port}
        room["bootstrap_room"] = 1
        _, answer = threads.map(
            lambda server: ask(server, PROMPT, 8, disaggregated_params=room), (prefill, decode)
        )
        assert decode.worker.engine.load.computed_tokens == len(answer.ids) == 8
    if dtype == "float32":
        Oracle(folder).check(answer, TIE)
    else:  # Rounding moves a logprob by hundredths, and another prompt's KV by ones.
        expected = Oracle(folder).scores(PROMPT + answer.ids)[-8:]
        assert largest_error(answer.logprobs, expected) < 0.25
