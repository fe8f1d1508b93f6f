"""Refreshes tests/recordings/ from the real engines. Commit whatever this changes."""

import contextlib

import pytest

from sglang_scheduler import SchedulerClient
from tests.support import recorder
from tests.support.recorded_engines import ENGINES
from tests.support.recorded_playback import surprises


@pytest.mark.services(*ENGINES)
def test_a_fresh_recording_gives_the_expected_outcomes(engine, service):
    row = ENGINES[service.name]

    recorder.refresh(row, lambda: recorder.record(row, engine.address))

    with contextlib.ExitStack() as stack:
        assert surprises(row, lambda address: stack.enter_context(SchedulerClient(address))) == {}
