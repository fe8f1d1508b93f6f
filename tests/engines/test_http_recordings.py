"""Refreshes the HTTP recordings from real SGLang. Commit whatever this changes."""

import pytest

from engines.install import fetch_model
from tests.support import http_recording
from tests.support.http_setups import ENGINE, SETUPS


@pytest.mark.services(ENGINE)
@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_every_case_is_recorded_and_the_engine_outlives_it(service, start_engine, setup, tmp_path):
    places = setup.prepare(fetch_model(setup.model), tmp_path)
    engine = start_engine(service, *setup.engine_flags, model=places["<model>"])

    exchanges = setup.play(engine.address, service.admin_key, places)

    assert not engine.has_ended()
    http_recording.refresh(setup.path, exchanges, engine=ENGINE)
