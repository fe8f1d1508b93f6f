"""When sim's steps end, by a clock that only the test and sim's own sleep move."""

from types import SimpleNamespace

import pytest

from sglang_ref_server.config import ServerConfig
from sglang_ref_server.engine.runner import Capacity, Span, StepPlan
from sglang_ref_server.sim import runner, timing


@pytest.mark.parametrize(
    ("is_ahead", "gap_s", "ends_s"),
    [(False, 3, [20, 43, 63]), (True, 3, [20, 40, 60]), (True, 100, [20, 120, 140])],
)
def test_a_step_planned_ahead_begins_when_the_last_ends(monkeypatch, is_ahead, gap_s, ends_s):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(timing, "time", clock)
    config = ServerConfig(model_path="sim", sim_decode_ms=20_000)
    language = SimpleNamespace(vocab_size=8)
    sim, ends = runner.SimRunner(language, Capacity(page_count=1, page_size=4), config), []
    for step in range(3):
        clock.sleep(gap_s if step == 1 else 0)
        sim.run(StepPlan([Span([1], 0, [0], [], decodes=True)], [], is_ahead=is_ahead and step > 0))
        ends.append(clock.now)
    assert ends == ends_s
