from functools import cache

import pytest
import torch

from tests.support import servers
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def serve():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no CUDA device")

    def on_cuda(model_path, **flags):
        # The default pool would take most of a GPU that others may be using.
        return servers.serve(model_path, **{"device": "cuda", "max_total_tokens": 65536, **flags})

    return on_cuda


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))
