"""The Python client on what real engines sent. The Go client must pass the same cases."""

import pytest

from sglang_ref_server.testing import Server
from sglang_scheduler import SchedulerClient
from tests.support.recorded_engines import ENGINES
from tests.support.recorded_playback import surprises

each_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


@each_engine
def test_the_client_gives_the_expected_outcome_in_each_case(engine, connect):
    assert surprises(engine, connect) == {}


@pytest.mark.slow  # tests/release/test_packaging.py runs it too, in an install without torch.
@each_engine
def test_the_command_replays_each_case(engine):
    assert surprises(engine, SchedulerClient, lambda path: Server(replay=path)) == {}
