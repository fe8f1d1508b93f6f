import contextlib

import pytest
import torch

from tests.support import servers


@pytest.fixture(scope="session", autouse=True)
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA device")


@pytest.fixture(scope="session", params=["triton", "torch"])
def ops(request):
    return request.param


@pytest.fixture(scope="session")
def serve(ops):
    @contextlib.contextmanager
    def on_cuda(model_path, **flags):
        # The default pool would take most of a GPU that others may be using.
        flags = {"device": "cuda", "ops": ops, "max_total_tokens": 65536, **flags}
        with servers.serve(model_path, **flags) as server:
            # A server that fell back would pass every test without running a kernel.
            assert server.deployment.backend["ops"] == ops
            yield server

    return on_cuda
