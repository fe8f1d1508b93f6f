"""No trainer, however wrong or late, ends the server or keeps other updates out."""

import contextlib
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from grpc import StatusCode

from sglang_ref_server.model.updates.broadcast import Group
from tests.support.servers import eventually
from tests.support.stores import master_port
from tests.support.training import fresh_answer, pb, worker

pytestmark = pytest.mark.slow

NORM = "model.norm.weight"


@pytest.fixture
def own():
    with worker() as own:
        own.shape = own.server.deployment.capabilities.weights.shapes[NORM]
        yield own


@pytest.fixture
def ranks(monkeypatch):
    """The server's processes for its groups."""
    processes, send = [], Group._send
    monkeypatch.setattr(
        Group, "_send", lambda group, value: (processes.append(group._process), send(group, value))
    )
    return processes


def join(own, port):
    place = {"master_address": "127.0.0.1", "master_port": port, "rank": 1, "world_size": 2}
    return own.admin.InitWeightsGroup.future(pb.InitWeightsGroupRequest(**place))


@contextlib.contextmanager
def trainer(own, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    with master_port() as port:
        joined, timeout = join(own, port), timedelta(seconds=60)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timeout, rank=0, world_size=2)
    try:
        joined.result()
        yield
    finally:
        dist.destroy_process_group()


def announce(own):
    specs = [{"name": NORM, "dtype": "float32", "shape": own.shape}]
    return own.admin.UpdateWeightsFromGroup.future(pb.UpdateWeightsFromGroupRequest(tensors=specs))


def test_a_broadcast_of_another_size_than_announced_is_refused(own, monkeypatch):
    with trainer(own, monkeypatch):
        for dtype, code in [(torch.half, "INVALID_ARGUMENT"), (torch.double, "ABORTED")]:
            call = announce(own)
            with contextlib.suppress(RuntimeError):
                dist.broadcast(torch.ones(own.shape, dtype=dtype), 0)
            assert call.code().name == code
    assert own.answer() == fresh_answer("tiny")


def test_a_late_trainer_delays_no_update_and_a_cancel_ends_its_group(own, ranks, monkeypatch):
    with trainer(own, monkeypatch):
        call = announce(own)
        eventually(lambda: len(ranks) == 2)
        assert own.update({NORM: torch.ones(own.shape)}) == "1"
        call.cancel()
        eventually(lambda: ranks[0].returncode is not None)
        assert announce(own).code() is StatusCode.NOT_FOUND


@pytest.mark.parametrize("is_stopping", [False, True])
def test_a_join_ends_with_its_caller_or_the_server(own, ranks, is_stopping):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        call = join(own, silent.getsockname()[1])
        eventually(lambda: ranks)
        own.server.begin_drain() if is_stopping else call.cancel()
        assert call.code() is (StatusCode.UNAVAILABLE if is_stopping else StatusCode.CANCELLED)
        eventually(lambda: ranks[0].returncode is not None)
