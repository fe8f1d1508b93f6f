"""Weights and adapters change the noise, and the prefix cache never hides that."""

import json
import socket

import numpy as np
import pytest
from safetensors.numpy import save, save_file

from sglang_scheduler import SchedulerError
from tests.support import http
from tests.support.sites import site
from tests.support.stores import master_port

from .models import ask, impersonate, write

FIRST = {"a": np.ones((2, 3), np.float32), "b": np.zeros(4, np.float16)}
SECOND = FIRST | {"b": np.ones(4, np.float16)}
LORA = {"peft_type": "LORA", "r": 2}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("updates") / "model").parent


@pytest.fixture(scope="module")
def shared(root):
    flags = {"allowed_path": (str(root),), "allow_remote_weights": True, "http_port": 0}
    with impersonate(root / "model", **flags) as server:
        server.first_answer = ask(server)[0]
        yield server


@pytest.fixture
def server(shared, root):
    shared.admin.update_weights_from_folder(root / "model")
    assert ask(shared) == (shared.first_answer, 0)
    return shared


def checkpoint(folder, tensors=None, name="model.safetensors"):
    folder.mkdir(exist_ok=True)
    if tensors:
        save_file(tensors, folder / name)
    return folder


def test_equal_tensors_give_equal_noise_by_every_route(server, root):
    admin = server.admin
    admin.update_weights(FIRST)
    (first, cached), checksum = ask(server), admin.weights_checksum()
    assert first != server.first_answer and cached == 0 and ask(server) == (first, 32)

    admin.update_weights({"b": SECOND["b"]})
    second = ask(server)
    assert second[0] not in (first, server.first_answer) and admin.weights_checksum() != checksum
    with site(save(FIRST)) as files:
        admin.update_weights_from_urls(files.url)
    assert (ask(server), admin.weights_checksum()) == ((first, 0), checksum)
    admin.update_weights_from_folder(checkpoint(root / "next", SECOND))
    assert ask(server) == second
    body = {"model_path": str(checkpoint(root / "next", FIRST))}
    assert http.post(server, "/update_weights_from_disk", body).ok()["success"]
    assert ask(server) == (first, 0)


def test_a_folder_without_weights_is_known_by_its_path(server, root):
    answers = []
    for name in ("step-1", "step-2", "step-1"):
        server.admin.update_weights_from_folder(checkpoint(root / name))
        answers.append(ask(server)[0])
    assert server.first_answer != answers[0] == answers[2] != answers[1]


def test_what_is_refused_changes_nothing(server, root):
    damaged = checkpoint(root / "damaged") / "model.safetensors"
    whole = save(FIRST)
    for data, problem in [(whole[:-1], "cut short"), (whole[:20], "malformed"), (b"", "is not")]:
        damaged.write_bytes(data)
        with pytest.raises(SchedulerError, match=f"model.safetensors: .*{problem}"):
            server.admin.update_weights_from_folder(damaged.parent)
    with pytest.raises(SchedulerError, match="is not a folder"):
        server.admin.update_weights_from_folder(root / "absent")
    with pytest.raises(SchedulerError, match="sim has no tensors"):
        server.admin.get_weight("a")
    assert "sim has no tensors" in http.post(server, "/weights_checker", {}).text
    assert ask(server) == (server.first_answer, 32)


def test_memory_can_be_released_and_resumed(server):
    server.admin.release_memory()
    server.admin.resume_memory()
    assert ask(server) == (server.first_answer, 0)


def test_each_adapter_has_its_own_noise_and_its_own_prefixes(server, root):
    for name, tensors in [("bare", None), ("saved", FIRST)]:
        folder = checkpoint(root / name, tensors, "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(LORA))
        server.client.load_lora(name, folder)
    server.admin.load_adapter("sent", FIRST, LORA)
    bare, saved, sent = (ask(server, lora_id=name) for name in ("bare", "saved", "sent"))
    assert saved == sent and (bare[1], saved[1]) == (0, 0)
    assert len({tuple(each) for each in (bare[0], saved[0], server.first_answer)}) == 3
    assert ask(server, lora_id="sent") == (sent[0], 32)
    # A prefill and a decode must hash alike.
    assert ask(server, [*range(40, 80), *sent[0][:4]], lora_id="sent")[0][:4] == sent[0][4:]

    server.admin.load_adapter("sent", SECOND, LORA)
    replaced, cached = ask(server, lora_id="sent")
    assert replaced != sent[0] and cached == 0
    with pytest.raises(SchedulerError, match="peft_type must be LORA"):
        server.admin.load_adapter("other", FIRST, {"peft_type": "IA3"})


@pytest.mark.thorough
def test_pages_on_disk_belong_to_their_weights(root, tmp_path):
    flags = {"hicache_storage_backend": "file", "allowed_path": (str(tmp_path),)}
    with impersonate(root / "model", **flags) as server:
        before = ask(server)[0]
    with impersonate(root / "model", **flags) as server:
        assert ask(server) == (before, 32)
        server.admin.update_weights(FIRST)
        after = ask(server)[0]
    with impersonate(root / "model", **flags) as server:
        server.admin.update_weights(SECOND)
        other, cached = ask(server)
    assert other not in (before, after) and cached == 0


@pytest.mark.slow
def test_a_broadcast_is_received(server, monkeypatch):
    import torch
    import torch.distributed as dist

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    with master_port() as port:
        server.admin.init_weights_group(
            "127.0.0.1",
            port,
            join=lambda: dist.init_process_group(
                "gloo", f"tcp://127.0.0.1:{port}", rank=0, world_size=2
            ),
        )
    try:
        tensors = {name: torch.from_numpy(values) for name, values in FIRST.items()}
        server.admin.update_weights_from_group(tensors, broadcast=lambda t: dist.broadcast(t, 0))
        server.admin.destroy_weights_group()
    finally:
        dist.destroy_process_group()
    received = ask(server)
    server.admin.update_weights(FIRST)
    assert ask(server) == received and received[0] != server.first_answer
