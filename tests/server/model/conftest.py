import shutil
from functools import partial

import pytest

from sglang_ref_server.model.ops import native
from tests.support import servers
from tests.support.oracle import Oracle

# The flags that select each CPU back end. Every test that takes `serve` runs on all of them.
BACKENDS = {"torch": {"ops": "torch"}, "native": {"ops": f"native-{native.instruction_sets()[0]}"}}


@pytest.fixture(scope="session", params=BACKENDS)
def serve(request):
    return partial(servers.serve, **BACKENDS[request.param])


@pytest.fixture(scope="module")
def server(serve):
    with serve("tiny") as server:
        yield server


@pytest.fixture(scope="module")
def oracle(server):
    return Oracle(server.deployment.tokenizer_folder)


@pytest.fixture
def own_checkpoint(checkpoint, tmp_path):
    return lambda name="llama": shutil.copytree(checkpoint(name), tmp_path / name)
