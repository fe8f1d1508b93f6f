import pytest

from sglang_scheduler import SchedulerClient


@pytest.fixture(scope="session")
def direct(tiny):
    """The answers of one ordinary worker, with no gateway between."""
    with SchedulerClient(tiny.address) as client:
        yield client
