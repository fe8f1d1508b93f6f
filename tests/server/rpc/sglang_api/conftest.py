import pytest

from tests.support.sglang_api import served


@pytest.fixture(scope="module")
def servers():
    flags = {"context_length": 2048, "page_size": 1}
    with served(**flags) as plain, served(exact_quirks=True, **flags) as exact:
        yield plain, exact


@pytest.fixture
def sim(servers):
    servers[0].admin.reset()
    return servers[0]


@pytest.fixture
def exact(servers):
    servers[1].admin.reset()
    return servers[1]
