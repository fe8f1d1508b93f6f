import pytest

from sglang_scheduler import AdminClient
from tests.support.vllm_native import served


@pytest.fixture(scope="package")
def servers():
    with served(enable_admin=True) as plain, served(enable_admin=True, exact_quirks=True) as exact:
        yield plain, exact


def _with_admin(worker):
    with AdminClient(worker.server.address) as worker.admin:
        yield worker
        worker.admin.reset()


@pytest.fixture
def sim(servers):
    yield from _with_admin(servers[0])


@pytest.fixture
def exact(servers):
    yield from _with_admin(servers[1])
