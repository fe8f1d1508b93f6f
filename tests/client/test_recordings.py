"""The Python client on what real engines sent. The Go client must pass the same cases."""

import pytest

from tests.support.recorded_engines import ENGINES
from tests.support.recorded_playback import surprises


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_the_client_gives_the_expected_outcome_in_each_case(engine, connect):
    assert surprises(engine, connect) == {}
