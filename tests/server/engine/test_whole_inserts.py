"""No span starts or ends within an insert whose tokens see each other both ways."""

from array import array

import pytest

from sglang_ref_server.engine.conditioning import Conditioning, Insert
from sglang_ref_server.engine.request import PromptKv
from sglang_ref_server.engine.runner import RECURRENT
from tests.support.paper_model import Bench

PROMPT = [position % 7 for position in range(26)]


def images(*places, last=0.0, is_whole=True):
    def insert(start, end):
        values = array("f", [0] * (end - start - 1) + [last])
        return Insert.of(start, end, values, is_image=True, is_whole=is_whole)

    return Conditioning(inserts=tuple(insert(*place) for place in places))


def spans(bench, prompt, conditioning, **fields):
    bench.add(prompt, new_tokens=1, conditioning=conditioning, **fields)
    found = []
    while not bench.scheduler.idle:
        found += [(span.start, span.end) for span in bench.step().spans]
    return found


def test_a_chunk_stops_before_an_image_and_grows_only_for_one_that_is_longer():
    found = spans(Bench(prefill_tokens_per_step=5), PROMPT, images((3, 7), (9, 20)))
    assert found == [(0, 3), (3, 8), (8, 9), (9, 20), (20, 25), (25, 26)]


def test_a_long_image_leaves_none_of_the_step_to_other_prompts():
    bench = Bench(prefill_tokens_per_step=5)
    bench.add(PROMPT[:15], conditioning=images((0, 12)))
    bench.add(PROMPT[1:])
    assert [len(span.token_ids) for span in bench.step().spans] == [12]


@pytest.mark.parametrize(
    ("length", "is_whole", "start"),
    [(26, True, 24), (23, True, 4), (22, True, 4), (23, False, 20)],
)
def test_a_cached_prefix_ends_at_a_page_that_is_outside_every_image(length, is_whole, start):
    bench, conditioning = Bench(), images((5, 13), (14, 22), is_whole=is_whole)
    spans(bench, PROMPT, conditioning)
    assert spans(bench, PROMPT[:length], conditioning) == [(start, length)]


def test_no_page_of_an_image_serves_one_that_differs_only_at_its_end():
    bench = Bench()
    spans(bench, PROMPT, images((4, 20)))
    assert spans(bench, PROMPT, images((4, 20), last=1)) == [(4, 26)]


def test_imported_kv_is_used_only_up_to_an_image_that_it_cuts():
    bench = Bench()
    imported = PromptKv(bytes(8 * 12), None, bench.scheduler.kv.epoch)
    assert spans(bench, PROMPT, images((6, 20)), imported_kv=imported) == [(6, 26)]


@pytest.mark.parametrize("place", [(5, 22), (14, 26), (9, 25), (2, 13)])
def test_recurrent_state_is_snapshotted_where_a_repeat_resumes_with_kv(place):
    def start_of_a_repeat(bench):
        spans(bench, PROMPT, images(place))
        return spans(bench, PROMPT, images(place))[0][0]

    recurrent = Bench(capacity={"abilities": RECURRENT, "state_slots": 8})
    assert start_of_a_repeat(recurrent) == start_of_a_repeat(Bench()) > 0


def test_equal_vectors_that_saw_only_backwards_do_not_serve_an_image():
    bench = Bench()
    spans(bench, PROMPT, images((4, 20), is_whole=False))
    assert spans(bench, PROMPT, images((4, 20))) == [(4, 26)]
