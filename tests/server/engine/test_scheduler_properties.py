import pytest

from sglang_ref_server.engine.events import Failure
from tests.support.paper_model import Bench
from tests.support.storms import storm


def hidden_states(updates, index):
    return [x for each in updates if each.index == index for run in each.vectors for x in run]


MORE_SEEDS = [pytest.param(seed, marks=pytest.mark.thorough) for seed in range(245, 400)]


@pytest.mark.parametrize("seed", [*range(245), *MORE_SEEDS])
def test_every_sample_ends_once_with_its_solo_output_and_no_page_leaks(seed):
    bench, sent, max_length = storm(seed, 150 <= seed < 220, seed >= 220, has_images=seed % 3 == 0)
    load = bench.scheduler.load()
    assert (load.running, load.waiting, load.used_tokens, load.waiting_tokens) == (0, 0, 0, 0)
    for request, fields in sent.items():
        events = bench.of(request)
        failed = isinstance(events[-1], Failure)
        updates = events[:-1] if failed else events
        alone = Bench(page_count=400, page_size=1, max_length=max_length, cache_prefixes=False)
        twin = alone.add(**fields)
        alone.finish()
        for index in range(request.n):
            own = [update for update in updates if update.index == index]
            assert all(update.finish is None for update in own[:-1])
            assert failed or own[-1].finish is not None
            output = [token for update in own for token in update.tokens]
            expected = alone.output(twin, index)
            if failed or own[-1].finish.reason == "abort":
                assert output == expected[: len(output)]
            else:
                assert output == expected
                assert own[0].prompt_scores == alone.of(twin)[0].prompt_scores
                assert hidden_states(own, index) == hidden_states(alone.of(twin), index)
                assert own[0].cached_tokens < len(request.prompt)
                assert (own[0].stored_tokens or 0) <= own[0].cached_tokens


def test_the_storms_do_preempt_reuse_prefixes_and_accept_drafts():
    benches = [storm(seed)[0] for seed in range(60)]
    loads = [bench.scheduler.load() for bench in benches]
    for bench in benches:
        bench.of(None)
    assert sum(bench.quiet_tokens > 0 for bench in benches) >= 20
    assert sum(load.preemptions > 0 for load in loads) >= 20
    assert sum(load.cached_tokens > 0 for load in loads) >= 20
    assert sum(0 < load.accepted_tokens < load.drafted_tokens for load in loads) >= 5


@pytest.mark.thorough
def test_the_storms_with_recurrent_state_do_preempt_and_resume_from_snapshots():
    benches = [storm(seed, is_limited=True)[0] for seed in range(220, 260)]
    loads = [bench.scheduler.load() for bench in benches if bench.runner.slots]
    assert sum(load.preemptions > 0 for load in loads) >= 10
    assert sum(load.cached_tokens > 0 for load in loads) >= 10
    assert not any(load.drafted_tokens for load in loads)


def test_the_storms_with_a_disk_do_read_from_it():
    def reads(bench, sent, _):
        return any(getattr(each, "stored_tokens", 0) for one in sent for each in bench.of(one))

    assert sum(reads(*storm(seed, has_disk=True)) for seed in range(150, 180)) >= 10
