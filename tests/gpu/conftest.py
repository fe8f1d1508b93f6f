"""TEST_DEVICE says what these tests do.

Unset, they skip if there is no GPU. With "cuda" they fail instead. With "cpu" they are rehearsed:
the CPU stands in for the GPU, on the torch ops and in the GPU's types.
"""

import contextlib
import os

import pytest
import torch

from sglang_ref_server.model import device as devices
from sglang_ref_server.model.ops.torch_ops import TorchOps
from tests.support import foreign, servers

_WANTED = os.environ.get("TEST_DEVICE")


@pytest.fixture(scope="session")
def device():
    if _WANTED == "cpu":
        return "cpu"
    if not torch.cuda.is_available():
        if _WANTED:
            pytest.exit(f"torch {torch.__version__} sees no CUDA device", returncode=1)
        pytest.skip("torch sees no CUDA device")
    return "cuda"


@pytest.fixture(scope="module", autouse=True)
def _stand_in(device):
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            choose, cuda = devices.choose_weight_type, torch.device("cuda")
            patch.setattr(devices, "choose_weight_type", lambda name, _, at: choose(name, cuda, at))
            patch.setattr(devices, "choose_ops", lambda _, cpu, dtype: TorchOps(cpu, dtype))
        yield


@pytest.fixture(scope="session")
def real_gpu(device):
    if device != "cuda":
        pytest.skip("the CPU cannot stand in for this")


@pytest.fixture(scope="session", params=["triton", "torch"])
def ops(request):
    if request.param == "triton":
        request.getfixturevalue("real_gpu")
    return request.param


@pytest.fixture(scope="session")
def serve_on(device):
    """Takes the ops that the server is to report, or "transformers", and returns a `serve`."""

    def serve_on(ops):
        @contextlib.contextmanager
        def serve(model_path, **flags):
            # The default pool would take most of a GPU that others may be using.
            defaults = {"device": device, "max_total_tokens": 65536}
            defaults["ops"] = "auto" if ops == "transformers" else ops
            with servers.serve(model_path, **defaults | flags) as server:
                # A server that fell back would pass every test without running a kernel.
                assert server.deployment.backend["ops"] == ops
                yield server

        return serve

    return serve_on


@pytest.fixture(scope="session")
def serve(serve_on, ops):
    return serve_on(ops)


@pytest.fixture(scope="session", params=["triton", "torch", "transformers"])
def model(request, serve_on, checkpoint, tmp_path_factory):
    """A float32 checkpoint's folder and its `serve`, for each way in which a model can run."""
    if request.param == "triton":
        request.getfixturevalue("real_gpu")
    if request.param == "transformers":
        folder = foreign.write_causal("phi", tmp_path_factory.mktemp("phi"))
    else:
        folder = checkpoint("llama-biases")
    return folder, serve_on(request.param)
