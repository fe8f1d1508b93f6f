import pytest

from sglang_scheduler import AdminClient
from tests.support.servers import serve


@pytest.fixture(scope="session")
def shared_sim():
    with (
        serve("sim", http_port=0, enable_admin=True) as server,
        AdminClient(server.address) as server.admin,
    ):
        yield server


@pytest.fixture
def sim(shared_sim):
    """A shared server with `http_url`, and `admin` over gRPC. It is reset after each test."""
    yield shared_sim
    shared_sim.admin.reset()
