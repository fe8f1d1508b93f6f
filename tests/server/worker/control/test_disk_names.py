"""Every route takes a mixture of experts under the names that its checkpoint has."""

import hashlib
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from tests.support import http, zoo
from tests.support.sites import site
from tests.support.stores import master_port
from tests.support.training import pb, pieces, worker

pytestmark = pytest.mark.thorough

EXPERT = "model.layers.0.mlp.experts.1.down_proj.weight"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    folder = zoo.write(zoo.build("qwen3_moe", seed=1), tmp_path_factory.mktemp("other"))
    with worker(str(folder)) as fresh:
        return folder, fresh.answer()


@pytest.fixture
def own(other):
    flags = {"allowed_path": (str(other[0]),), "allow_remote_weights": True, "http_port": 0}
    with worker(str(zoo.folder("qwen3_moe")), **flags) as own:
        yield own


def by_upload(own, file, _):
    own.admin.UpdateWeights(pieces(file.read_bytes()))


def by_folder(own, file, _):
    assert http.post(own.server, "/update_weights_from_disk", {"model_path": str(file.parent)}).ok


def by_url(own, file, _):
    with site(file.read_bytes()) as host:
        own.admin.UpdateWeightsFromUrls(pb.UpdateWeightsFromUrlsRequest(urls=[f"{host.url}/w"]))


def by_broadcast(own, file, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    with master_port() as port:
        place = {"master_address": "127.0.0.1", "master_port": port, "rank": 1, "world_size": 2}
        joined = own.admin.InitWeightsGroup.future(pb.InitWeightsGroupRequest(**place))
        address, timeout = f"tcp://127.0.0.1:{port}", timedelta(seconds=60)
        dist.init_process_group("gloo", address, timeout, rank=0, world_size=2)
    try:
        joined.result()
        tensors = list(load_file(file).items())
        for bucket in (tensors[::2], tensors[1::2]):
            specs = [{"name": n, "dtype": "float32", "shape": each.shape} for n, each in bucket]
            request = pb.UpdateWeightsFromGroupRequest(tensors=specs)
            call = own.admin.UpdateWeightsFromGroup.future(request)
            for _, tensor in bucket:
                dist.broadcast(tensor, 0)
            call.result()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("send", [by_upload, by_folder, by_url, by_broadcast])
def test_the_answer_is_that_of_a_fresh_load(own, other, send, monkeypatch):
    folder, answer = other
    assert own.answer() != answer
    send(own, folder / "model.safetensors", monkeypatch)
    assert own.answer() == answer


def test_an_expert_and_its_digest_are_read_by_its_name(own):
    expert = load_file(zoo.folder("qwen3_moe") / "model.safetensors")[EXPERT]
    rows = http.post(own.server, "/get_weights_by_name", {"name": EXPERT, "truncate_size": 3})
    assert torch.equal(torch.tensor(rows.json()), expert[:3])
    digests = http.post(
        own.server, "/weights_checker", {"action": "raw_checksum", "names": [EXPERT]}
    )
    assert hashlib.sha256(expert.numpy().tobytes()).hexdigest() in str(digests.json())
