import pytest

from sglang_scheduler import SchedulerClient


@pytest.fixture(scope="session")
def client(tiny):
    with SchedulerClient(tiny.address) as client:
        yield client
