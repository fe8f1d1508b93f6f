import socket

import pytest

from tests.support.servers import serve


@pytest.fixture(scope="package")
def sim():
    """Its context is short enough to fill, and its cache may be flushed."""
    with serve("sim", context_length=512) as server:
        yield server


@pytest.fixture(scope="package")
def native():
    """A stand-in for each of the engines' own services, by its protocol."""
    with (
        serve("sim", protocol="sglang-api-v1", context_length=512) as sglang,
        serve("sim", protocol="vllm-native", context_length=512) as vllm,
    ):
        yield {"sglang-api-v1": sglang, "vllm-native": vllm}


@pytest.fixture(scope="package")
def embedder():
    with serve(is_embedding=True) as server:
        yield server


@pytest.fixture
def nobody():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
