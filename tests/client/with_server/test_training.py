"""Every training method of both admin clients, against a real server."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from grpc import StatusCode
from safetensors.torch import load_file, save, save_file

from sglang_scheduler import AdminClient, AsyncAdminClient, SchedulerClient, ServerError
from tests.client.with_server.trainer import NORM, SQUARE, as_tensor
from tests.support.blocking import Blocking
from tests.support.paths import ROOT
from tests.support.servers import serve

GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
ONES = {NORM: torch.ones(64)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def server(files):
    flags = {"enable_admin": True, "allow_remote_weights": True, "allowed_path": (str(files),)}
    with serve(**flags) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with SchedulerClient(server.address, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def original(client):
    return load_file(Path(client.model_info().tokenizer_path, "model.safetensors"))


@pytest.fixture
def blocking(server, original):
    with AdminClient(server.address) as admin:
        admin.reset()
        admin.update_weights(original, version="start")
        yield admin


@pytest.fixture(params=["blocking", "asyncio"])
def admin(request, server, blocking):
    if request.param == "blocking":
        yield blocking
        return
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        with Blocking(AsyncAdminClient(server.address), loop) as admin:
            yield admin
        loop.run_until_complete(loop.shutdown_default_executor())


@contextlib.contextmanager
def refused(code, text=None):
    with pytest.raises(ServerError, match=text) as caught:
        yield
    assert caught.value.code is code


@pytest.mark.parametrize(
    "form",
    [
        lambda t: {SQUARE: t},
        lambda t: [(SQUARE, t.T.contiguous().T.requires_grad_())],
        lambda t: iter([(NORM, torch.ones(128)[::2]), (SQUARE, t.bfloat16())]),
        lambda t: {SQUARE: np.asfortranarray(t.numpy().astype(">f8"))},
        lambda t: {SQUARE: t.half().numpy()},
        lambda t: save({SQUARE: t}),
    ],
    ids=["mapping", "strided with grad", "bfloat16", "big-endian", "numpy", "bytes"],
)
def test_what_is_sent_is_read_back(admin, client, form):
    values = (torch.arange(64 * 64) % 251).float().view(64, 64)  # Exact in every type here.
    version = admin.update_weights(form(values))
    weight = admin.get_weight(SQUARE)
    assert (weight.name, weight.shape) == (SQUARE, (64, 64))
    assert torch.equal(as_tensor(weight).float(), values)
    assert client.model_info().weight_version == version != "start"


def test_a_checkpoint_comes_from_a_folder_or_a_url(admin, original, files):
    before = admin.weights_checksum()
    save_file(original | ONES, files / "model.safetensors")
    assert admin.update_weights_from_folder(files, version="folder") == "folder"
    assert (after := admin.weights_checksum()) != before

    admin.update_weights(original)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=files)) as web:
        threading.Thread(target=web.handle_request, daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}/model.safetensors"
        assert admin.update_weights_from_urls(url, version="url") == "url"
    assert admin.weights_checksum() == after


@pytest.mark.parametrize("error", [OSError("the disk"), ServerError(StatusCode.ABORTED, "mine")])
def test_a_failure_to_produce_is_raised_as_itself_and_changes_nothing(admin, original, error):
    def tensors():
        yield from ((name, torch.ones_like(each).double()) for name, each in original.items())
        raise error

    before = admin.weights_checksum()
    with pytest.raises(type(error)) as caught:
        admin.update_weights(tensors())
    assert caught.value is error
    assert (admin.weights_checksum(), admin.state().weight_version) == (before, "start")
    assert admin.update_weights(ONES, version="next", timeout_s=30) == "next"


def test_a_refusal_in_mid_upload_stops_it_and_keeps_its_reason(admin):
    endless = iter(lambda: ("nobody", torch.zeros(1 << 20)), None)
    with refused(StatusCode.INVALID_ARGUMENT, "no weight 'nobody'"):
        admin.update_weights(endless)


def test_the_loop_runs_while_tensors_are_made_and_cancelling_changes_nothing(server, blocking):
    begun, go_on = threading.Event(), threading.Event()

    def tensors():
        yield from ONES.items()
        begun.set()
        go_on.wait()

    async def main():
        async with AsyncAdminClient(server.address) as admin:
            update = asyncio.create_task(admin.update_weights(tensors()))
            await asyncio.to_thread(begun.wait)
            update.cancel()
            await asyncio.wait([update])
            go_on.set()
            return update.cancelled()

    before = blocking.weights_checksum()
    assert asyncio.run(main())
    assert (blocking.weights_checksum(), blocking.state().weight_version) == (before, "start")


def test_a_closed_client_sends_nothing(admin):
    admin.close()
    with refused(StatusCode.CANCELLED, "closed"):
        admin.update_weights(ONES)


@pytest.mark.interop
def test_a_trainer_broadcasts_with_either_client(server, blocking, original):
    with serve(enable_admin=True) as other, AdminClient(other.address) as second:
        said = subprocess.check_output(
            [
                sys.executable,
                "-m",
                "tests.client.with_server.trainer",
                server.address,
                other.address,
            ],
            cwd=ROOT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            text=True,
        )
        assert {"blocking", "asyncio"} <= set(said.splitlines())
        for admin in (blocking, second):
            assert torch.equal(as_tensor(admin.get_weight(NORM)), original[NORM] * 2)
            assert torch.equal(as_tensor(admin.get_weight(SQUARE)), original[SQUARE].T)


def test_a_group_that_was_never_joined_is_not_found(admin):
    with refused(StatusCode.NOT_FOUND):
        admin.update_weights_from_group(ONES, group_name="absent")
    with refused(StatusCode.NOT_FOUND):
        admin.destroy_weights_group("absent")


def test_an_adapter_comes_straight_from_peft(admin, client):
    import peft
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(client.model_info().tokenizer_path)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    tensors = peft.get_peft_model_state_dict(model)
    admin.load_adapter("object", tensors, config)
    admin.load_adapter("dict", iter(tensors.items()), config.to_dict(), pinned=True)
    expected = model(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(-1)[7].item()
    for name in ("object", "dict"):
        assert client.score([5, 6], [7], lora_id=name).logprob == pytest.approx(expected, abs=1e-4)
    assert {each.lora_id: each.pinned for each in client.list_loras()} == {
        "object": False,
        "dict": True,
    }


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_stream_lists_the_versions_on_both_sides_of_a_pause(admin, client, mode):
    with client.stream([5, 6], max_new_tokens=None, ignore_eos=True) as events:
        next(events)
        admin.pause(mode)
        paused = admin.state()
        assert paused.is_paused and paused.retracted == (mode == "retract")
        admin.update_weights(ONES, version="new")
        admin.resume()
        client.generate([7], **GREEDY)  # The stream shares its steps.
        admin.abort_all()
        result = events.result()
    assert result.completions[0].finish_reason == "abort"
    assert result.weight_versions == ["start", "new"]


def test_the_version_is_renamed_alone(admin, client):
    before = admin.weights_checksum()
    assert admin.set_weight_version("step 9") == "step 9"
    assert client.generate([5], **GREEDY).weight_versions == ["step 9"]
    assert admin.weights_checksum() == before


def test_memory_is_released_whole_or_in_part(admin, client):
    def released():
        state = admin.state()
        return state.weights_released, state.kv_cache_released

    before = client.generate([5], **GREEDY).completions
    admin.release_memory()
    assert released() == (True, True)
    with refused(StatusCode.UNAVAILABLE):
        client.generate([5])
    admin.resume_memory(kv_cache=False)
    assert released() == (False, True)
    admin.resume_memory()
    assert client.generate([5], **GREEDY).completions == before
    admin.release_memory(weights=False)
    assert released() == (False, True)


def test_settings_change_alone_and_can_be_put_back(admin):
    before = admin.state().settings
    changes = {"max_running_requests": 3, "max_queued_requests": 0, "step_delay_s": 0.25}
    assert admin.set_state(**changes).settings == before | changes
    assert admin.set_state(**before).settings == before


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda a: a.update_weights("folder"), TypeError, "state_dict"),
        (lambda a: a.update_weights([torch.ones(2)]), TypeError, "pairs"),
        (lambda a: a.update_weights({NORM: [1.0]}), TypeError, "norm.weight must be a torch"),
        (lambda a: a.update_weights({NORM: np.arange(64)}), TypeError, "got int64"),
        (lambda a: a.update_weights(ONES, version=3), TypeError, "version"),
        (lambda a: a.update_weights_from_group({}), ValueError, "one or more"),
        (lambda a: a.init_weights_group("127.0.0.1", 1, rank=0), ValueError, "rank"),
        (lambda a: a.load_adapter("a", ONES, None), TypeError, "config"),
        (lambda a: a.pause("nap"), ValueError, "abort, retract, in_place"),
        (lambda a: a.release_memory(weights=False, kv_cache=False), ValueError, "at least one"),
        (lambda a: a.set_state(speed=2), TypeError, "speed is not a setting"),
    ],
)
def test_a_bad_argument_is_named(admin, call, error, text):
    with pytest.raises(error, match=text):
        call(admin)
