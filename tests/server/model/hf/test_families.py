"""Today's families give transformers' answers, however the engine comes to compute them."""

import pytest
from safetensors.torch import load_file

from tests.support import zoo
from tests.support.answers import ask, ask_together, request
from tests.support.oracle import TOLERANCE, largest_error
from tests.support.servers import serve
from tests.support.training import worker
from tests.support.upstream import completes
from tests.support.zoo_checks import Prompt, Reference, check_every_way, text_prompts

pytestmark = pytest.mark.thorough

hybrids = pytest.mark.parametrize("kind", zoo.HYBRIDS)


@pytest.mark.parametrize("kind", zoo.FAMILIES)
def test_alone_batched_forked_chunked_warm_and_preempted(kind, record_property):
    record_property("error", check_every_way(zoo.folder(kind)))


@hybrids
def test_a_second_request_with_the_same_200_tokens_reports_cached_tokens(kind):
    shared, *endings = text_prompts(200, 9, 14)
    first, second = (Prompt(shared.ids + ending.ids) for ending in endings)
    with serve(zoo.folder(kind), threads=1) as server:
        answers = [ask(server, prompt.ids, 4) for prompt in (first, second)]
    assert answers[0].cached_tokens == 0 and 128 <= answers[1].cached_tokens <= 200
    Reference(zoo.folder(kind)).check(second, answers[1])


@hybrids
def test_a_hybrid_scores_a_prompt_from_any_position(kind):
    reference, (prompt,) = Reference(zoo.folder(kind)), text_prompts(150)
    with serve(zoo.folder(kind), threads=1) as server:
        for start in (0, 140, 77):  # All but the first find the prompt in the cache.
            (answer,) = ask_together(server, [request(prompt.ids, 0, logprob_start_len=start)])
            assert len(answer.prompt_logprobs) == 149 - start
            assert answer.cached_tokens <= start and (start < 128 or answer.cached_tokens)
            reference.check(prompt, answer, f"from {start}")


def error_of(complete, prompt, reference, first=0):
    ids = list(complete.output_ids)
    rows = reference.logprobs(prompt, ids)[len(prompt.ids) - 1 : -1]
    expected = rows[range(len(ids)), ids]
    return largest_error(list(complete.output_logprobs.token_logprobs)[first:], expected[first:])


@hybrids
def test_a_hybrid_goes_on_after_a_pause_and_after_a_weight_update(kind, tmp_path):
    new = zoo.write(zoo.build(kind, seed=1), tmp_path)
    before, after, (prompt,) = Reference(zoo.folder(kind)), Reference(new), text_prompts(40)
    with worker(zoo.folder(kind), threads=1) as own:
        for mode in ("in_place", "retract"):
            (call,) = own.midway([prompt.ids], mode, max_new_tokens=40)
            assert not call.done()
            own.resume()
            assert error_of(completes(call)[0], prompt, before) < TOLERANCE

        steps = own.state().steps
        (call,) = own.midway([prompt.ids], "retract", max_new_tokens=40)
        made = own.state().steps - steps
        own.update(load_file(new / "model.safetensors"))
        own.resume()
        # No state of the old weights is left, either in the sample or in a snapshot.
        assert made < 40 and error_of(completes(call)[0], prompt, after, made) < TOLERANCE
        assert error_of(own.answer(prompt.ids), prompt, after) < TOLERANCE
