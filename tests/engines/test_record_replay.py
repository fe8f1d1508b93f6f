"""Traffic that is recorded from a real engine replays to both clients with equal results."""

import pytest

from tests.support.record_and_replay import check_replay_equals_worker
from tests.support.recorded_engines import ENGINES


@pytest.mark.services(*ENGINES)
def test_a_replay_gives_both_clients_what_the_engine_gave(engine, tmp_path, go_program, smollm):
    check_replay_equals_worker(engine.address, tmp_path, go_program, tokenizer=smollm)
