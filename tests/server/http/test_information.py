from tests.support.http import get


def test_a_fresh_worker_is_healthy(sim):
    assert get(sim, "/health").status == 200
