"""Weight updates, memory release and adapters, on our own forward pass and on transformers."""

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from sglang_scheduler import AdminClient
from tests.support.answers import ask, ask_together, request
from tests.support.checkpoints import random_prompts
from tests.support.foreign import trained, write_adapter
from tests.support.oracle import Oracle
from tests.support.parity import TIE
from tests.support.stores import master_port

pytestmark = pytest.mark.gpu
PROMPTS = random_prompts(40, 3, 17)


@contextlib.contextmanager
def administered(serve, folder, **flags):
    with (
        serve(folder, **{"enable_admin": True, "dtype": "float32"} | flags) as server,
        AdminClient(server.address) as admin,
    ):
        yield server, admin


def assert_serves(server, folder):
    oracle = Oracle(folder)
    for answer in ask_together(server, [request(prompt, 8) for prompt in PROMPTS]):
        oracle.check(answer, TIE)


def test_each_update_is_what_the_next_answers_come_from(model, device, tmp_path):
    folder, serve = model
    state = trained(folder, tmp_path / "first")
    trained(folder, tmp_path / "second", seed=2)
    with administered(serve, folder, allowed_path=(str(tmp_path),)) as (server, admin):
        assert_serves(server, folder)
        admin.update_weights({name: tensor.to(device) for name, tensor in state.items()})
        assert_serves(server, tmp_path / "first")
        admin.update_weights_from_folder(tmp_path / "second")
        assert_serves(server, tmp_path / "second")


def test_an_update_in_half_precision_equals_a_fresh_start(model, tmp_path):
    folder, serve = model
    state = trained(folder, tmp_path, dtype=torch.float16)
    with administered(serve, folder, dtype="auto") as (server, admin):
        before = ask(server, PROMPTS[0], 8)
        admin.update_weights(state)
        after = ask(server, PROMPTS[0], 8)
    with serve(tmp_path, skip_tokenizer_init=True) as fresh:
        assert after == ask(fresh, PROMPTS[0], 8) != before


def test_two_workers_in_a_process_are_updated_and_then_asked_at_once(model, tmp_path):
    folder, serve = model
    state = trained(folder, tmp_path)
    with administered(serve, folder) as first, administered(serve, folder) as second:
        servers, admins = zip(first, second, strict=True)
        for admin in admins:
            admin.update_weights(state)
            admin.release_memory()
            admin.resume_memory()
        with ThreadPoolExecutor() as threads:
            answers = list(threads.map(lambda server: ask(server, PROMPTS[0], 8), servers))
    for answer in answers:
        Oracle(tmp_path).check(answer, TIE)


def test_a_trainer_on_the_same_gpu_broadcasts_on_gloo(model, device, tmp_path, monkeypatch):
    folder, serve = model
    state = {name: tensor.to(device) for name, tensor in trained(folder, tmp_path).items()}
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])

    def join():
        timeout = timedelta(seconds=120)
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timeout, rank=0, world_size=2)

    with administered(serve, folder) as (server, admin), master_port() as port:
        admin.init_weights_group("127.0.0.1", port, join=join, backend="gloo")
        try:
            admin.update_weights_from_group(state, broadcast=lambda each: dist.broadcast(each, 0))
        finally:
            dist.destroy_process_group()
        assert_serves(server, tmp_path)


@pytest.mark.parametrize("part", ["weights", "kv_cache"])
def test_released_memory_goes_back_to_the_gpu_and_answers_stay_right(model, device, part):
    folder, serve = model
    with administered(serve, folder) as (server, admin):
        assert_serves(server, folder)
        capacity, before = server.deployment.capacity, torch.cuda.memory_allocated()
        sizes = {
            "weights": capacity.weight_bytes,
            "kv_cache": capacity.tokens * capacity.token_bytes,
        }
        admin.release_memory(**{each: each == part for each in sizes})
        if device == "cuda":
            assert before - torch.cuda.memory_allocated() > 0.9 * sizes[part]
        admin.resume_memory()
        assert_serves(server, folder)


def test_a_batch_of_several_adapters_answers_as_in_peft(model, tmp_path):
    import peft

    folder, serve = model
    oracles = {name: Oracle(folder) for name in ("a", "", "b")}
    for seed, name in enumerate("ab"):
        adapter = write_adapter(folder, tmp_path / name, seed)
        oracles[name].model = peft.PeftModel.from_pretrained(
            oracles[name].model, adapter, torch_device="cpu"
        )
    paths = tuple(f"{name}={tmp_path / name}" for name in "ab")
    # The request without an adapter ends last, so that its last steps replay a graph.
    requests = [request(PROMPTS[0], 6 if name else 10, lora_id=name) for name in oracles]
    with serve(folder, dtype="float32", lora_paths=paths) as server:
        answers = ask_together(server, requests)
    for oracle, answer in zip(oracles.values(), answers, strict=True):
        oracle.check(answer, TIE)
    assert len({answer.logprobs[0] for answer in answers}) == 3
