"""An updated server answers as a fresh one on the new weights; a failed update changes nothing."""

import contextlib
import functools
import hashlib
import http.server
import json
import shutil
import socket
import subprocess
import sys
import threading

import grpc
import pytest
import torch
from grpc import StatusCode
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from sglang_ref_server.worker import limits
from tests.support import foreign, upstream
from tests.support.checkpoints import write_checkpoint
from tests.support.oracle import Oracle
from tests.support.paths import ROOT
from tests.support.training import (
    PROMPT,
    as_bytes,
    fresh_answer,
    pb,
    pieces,
    trained,
    versions,
    worker,
)
from tests.support.upstream import completes, refusal

pytestmark = pytest.mark.thorough

KEY, NORM = "model.layers.1.self_attn.k_proj.weight", "model.norm.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def base(tiny):
    return tiny.deployment.tokenizer_folder


@pytest.fixture(scope="module")
def new(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("new")
    return folder, trained(base, folder), fresh_answer(folder)


def failure(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments)
    return caught.value.code(), caught.value.details()


def read(own, name):
    first, *rest = own.admin.GetWeight(pb.GetWeightRequest(name=name))
    data = bytearray(b"".join(piece.data for piece in (first, *rest)))
    return torch.frombuffer(data, dtype=getattr(torch, first.spec.dtype)).view(*first.spec.shape)


def checksum(own):
    return own.admin.GetWeightsChecksum(pb.GetWeightsChecksumRequest()).sha256


def digest(state):
    parts = (name.encode() + state[name].float().numpy().tobytes() for name in sorted(state))
    return hashlib.sha256(b"".join(parts)).hexdigest()


@contextlib.contextmanager
def files_of(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("kind", ["bytes", "shards", "folder", "url"])
def test_each_kind_of_update_equals_a_fresh_server(new, kind):
    folder, state, expected = new
    with worker(allowed_path=(str(folder),), allow_remote_weights=True) as own:
        assert own.answer() != expected and own.answer().cached_tokens == 32
        if kind == "bytes":
            own.update(state)
        elif kind == "shards":
            own.admin.UpdateWeights(pieces(b"".join(as_bytes({k: v}) for k, v in state.items())))
        elif kind == "folder":
            own.admin.UpdateWeightsFromFolder(pb.UpdateWeightsFromFolderRequest(path=str(folder)))
        else:
            with files_of(folder) as url:
                urls = [f"{url}/model.safetensors"]
                own.admin.UpdateWeightsFromUrls(pb.UpdateWeightsFromUrlsRequest(urls=urls))
        call = own.start()
        assert (completes(call), versions(call), expected.cached_tokens) == ([expected], "1", 0)
        assert own.stub.GetModelInfo(upstream.pb.GetModelInfoRequest()).weight_version == "1"
        assert checksum(own) == digest(state)


MODELS = {
    "qwen2": lambda folder: write_checkpoint("qwen2", folder),
    "qwen3": lambda folder: write_checkpoint("qwen3", folder),
    "gpt2": lambda folder: foreign.write_causal("gpt2", folder),
    "mixtral": lambda folder: foreign.write_causal("mixtral", folder),
}


@pytest.mark.parametrize(
    ("kind", "flags"), [*((kind, {}) for kind in MODELS), ("qwen2", {"ops": "torch"})]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_models_and_types(tmp_path, kind, flags, dtype):
    old = MODELS[kind](tmp_path / "old")
    state = trained(old, tmp_path / "new", dtype=dtype)
    with worker(old, allowed_path=(str(tmp_path),), **flags) as own:
        before = own.answer()
        own.update(state)
        assert own.answer() == fresh_answer(tmp_path / "new", flags=flags) != before
        for name, tensor in state.items():
            assert (found := read(own, name)).dtype is dtype and torch.equal(found, tensor)
        own.admin.UpdateWeightsFromFolder(pb.UpdateWeightsFromFolderRequest(path=str(old)))
        assert own.answer() == before


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.float8_e4m3fn])
def test_one_tensor_of_a_fused_product_in_another_type(base, new, tmp_path, dtype):
    state = load_file(base / "model.safetensors") | {KEY: new[1][KEY].to(dtype).float()}
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((base / "config.json").read_bytes())
    with worker() as own:
        assert own.update({KEY: state[KEY].to(dtype)}, "step 7") == "step 7"
        assert own.answer() == fresh_answer(tmp_path)
        assert checksum(own) == digest(state)


def test_tied_names(base, tmp_path):
    state = load_file(base / "model.safetensors")
    head = state.pop(HEAD)
    save_file(state, tmp_path / "model.safetensors")
    settings = json.loads((base / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with worker(tmp_path) as own:
        tied = own.answer()
        own.update({HEAD: head})
        assert torch.equal(read(own, EMBEDDING), head)
        own.update({HEAD: head, EMBEDDING: state[EMBEDDING]})
        assert own.answer() == fresh_answer("tiny")
        own.update({HEAD: state[EMBEDDING], EMBEDDING: state[EMBEDDING]})
        assert (own.answer(), checksum(own)) == (tied, digest(state))


def test_a_refused_update_changes_nothing(new, tmp_path):
    folder, state, _ = new
    whole = as_bytes(state)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    uploads = {
        "no weight 'extra'": as_bytes(state | {"extra": torch.ones(1)}),
        "has shape (3,)": as_bytes(state | {NORM: torch.ones(3)}),
        "not finite": as_bytes(state | {NORM: state[NORM] / 0}),
        "is 'I64'": as_bytes({NORM: state[NORM].long()}),
        "sent twice": whole + whole,
        "cut short": whole[:-1],
        "not safetensors": b"PK\3\4" * 9,
        "malformed": b"\2\0\0\0\0\0\0\0[]",
    }
    with worker(allowed_path=(str(tmp_path),)) as own:
        before, admin = own.answer(), own.admin
        for problem, data in uploads.items():
            code, details = failure(admin.UpdateWeights, pieces(data))
            assert code is StatusCode.INVALID_ARGUMENT and problem in details
        assert "version" in failure(own.update, state, "a,b")[1]
        assert "is_last" in failure(admin.UpdateWeights, iter([*pieces(whole)][:-1]))[1]
        for path in (folder, tmp_path):
            message = pb.UpdateWeightsFromFolderRequest(path=str(path))
            assert "--allowed-path" in failure(admin.UpdateWeightsFromFolder, message)[1]
        with files_of(folder) as url:
            message = pb.UpdateWeightsFromUrlsRequest(urls=[f"{url}/model.safetensors"])
            assert "--allow-remote-weights" in failure(admin.UpdateWeightsFromUrls, message)[1]
        after = own.answer()
        assert (after.output_logprobs, after.cached_tokens) == (before.output_logprobs, 32)
        assert own.state().weight_version == "default"


def test_sixteen_streams_pass_a_killed_upload_and_an_update(base, new):
    folder, state, _ = new
    prompts = [[token, *PROMPT] for token in range(16)]
    with worker(chunked_prefill_size=-1) as own:
        calls = own.midway(prompts, stream=True)
        halfway, never = threading.Event(), threading.Event()

        def killed():
            yield from [*pieces(as_bytes(state))][:4]
            halfway.set()
            never.wait()

        upload = own.admin.UpdateWeights.future(killed())
        halfway.wait()
        upload.cancel()
        never.set()
        own.admin.SetState(pb.Settings(step_delay_s=0.02))
        own.resume()
        assert own.update(state, "new") == "new"
        own.admin.SetState(pb.Settings(step_delay_s=0))
        found = [completes(call)[0] for call in calls]
        assert {versions(call) for call in calls} == {"default,new"}

        # Each leaves the old weights' numbers at the same step.
        oracle, turns = Oracle(base), set()
        for prompt, each in zip(prompts, found, strict=True):
            expected = oracle.scores([*prompt, *each.output_ids])[len(prompt) - 1 :]
            gaps = torch.tensor(list(each.output_logprobs.token_logprobs)) - expected
            turns.add(int((gaps.abs() > 2e-5).nonzero()[0]))
        assert len(turns) == 1 and 0 < min(turns) < 300

        # Their KV mixes the two, so none of it is cached.
        assert own.state().cached_pages == own.state().used_pages == 0
        assert own.answer(prompts[0]) == fresh_answer(folder, prompts[0])


TRAINER = """
import os, sys, torch, torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.distributed_c10d import _new_process_group_helper, _world
from tests.support.stores import master_port
name, state, store_is_open = sys.argv[1], load_file(sys.argv[2]), master_port()
print(port := store_is_open.__enter__(), flush=True)
address, group = f"tcp://127.0.0.1:{port}", None
if name:  # As SGLang's trainers make a second group.
    store = dist.PrefixStore(name, next(dist.rendezvous(address, 0, 2))[0])
    group, _ = _new_process_group_helper(2, 0, [], "gloo", store, group_name=name,
                                         timeout=dist.default_pg_timeout)
    _world.pg_group_ranks[group] = {0: 0, 1: 1}
else:
    dist.init_process_group("gloo", init_method=address, rank=0, world_size=2)
for key in [*sorted(state)] * 2 + sorted(state)[:2]:
    dist.broadcast(state[key], 0, group=group)
os._exit(0)
"""


@pytest.mark.parametrize("name", ["", "weights"])
def test_a_broadcast_and_a_trainer_that_dies_in_one(new, name, monkeypatch):
    folder, state, expected = new
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    specs = [{"name": key, "dtype": "float32", "shape": state[key].shape} for key in sorted(state)]
    right = pb.UpdateWeightsFromGroupRequest(group_name=name, tensors=specs)
    wrong = pb.UpdateWeightsFromGroupRequest(group_name=name, tensors=specs)
    wrong.tensors[0].name = "head"
    command = [sys.executable, "-c", TRAINER, name, folder / "model.safetensors"]
    with worker() as own, subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as trainer:
        port = int(trainer.stdout.readline())
        place = {"master_address": "127.0.0.1", "master_port": port, "rank": 1, "world_size": 2}
        own.admin.InitWeightsGroup(pb.InitWeightsGroupRequest(group_name=name, **place))
        update = own.admin.UpdateWeightsFromGroup
        assert "no weight 'head'" in failure(update, wrong)[1]
        assert update(right).version == "1"
        assert failure(update, right)[0] is StatusCode.ABORTED
        assert failure(update, right)[0] is StatusCode.NOT_FOUND
        assert (own.answer(), own.state().weight_version) == (expected, "1")


def test_an_adapter_from_tensors_equals_its_folder_and_replaces_its_namesake(base, tmp_path):
    folders = [foreign.write_adapter(base, tmp_path / str(seed), seed) for seed in (1, 2)]
    with worker() as own:
        for folder in folders:
            data = (folder / "adapter_model.safetensors").read_bytes()
            settings = (folder / "adapter_config.json").read_text()
            message = pb.LoadAdapterRequest(name="a", config_json=settings, data=data, is_last=True)
            own.admin.LoadAdapter(iter([message]))
            flags = {"lora_paths": (f"a={folder}",)}
            assert own.answer(lora_id="a") == fresh_answer("tiny", flags=flags, lora_id="a")


def test_kv_from_before_an_update_is_not_handed_to_a_decode_worker(new):
    _, state, expected = new
    prefill = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
    with worker(**prefill) as first, worker(disaggregation_mode="decode") as second:
        place = {"bootstrap_host": "127.0.0.1", "bootstrap_port": first.server.bootstrap_port}
        rooms = [{"disaggregated_params": place | {"bootstrap_room": room}} for room in (1, 2)]
        waiting = [first.start(**room) for room in rooms]
        upstream_loads = upstream.pb.GetLoadsRequest()
        while (
            first.stub.GetLoads(upstream_loads).loads[0].disaggregation.prefill_prealloc_queue_reqs
            < 2
        ):
            pass
        first.update(state)
        assert "differ in" in refusal(second.start(**rooms[0]), StatusCode.FAILED_PRECONDITION)
        second.update(state)
        assert second.answer(**rooms[1]) == expected
        assert completes(waiting[1])


def test_a_silent_upload_gives_way(new, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SILENCE_SECONDS", 0.2)
    with worker() as own:
        over = threading.Event()
        code, _ = failure(own.admin.UpdateWeights, iter(over.wait, True))
        over.set()
        monkeypatch.undo()
        assert (code, own.update(new[1])) == (StatusCode.DEADLINE_EXCEEDED, "1")


def test_a_known_image_is_encoded_again_by_a_new_vision_tower(tmp_path):
    (tmp_path / "old").mkdir()
    folder = foreign.write_vision("llava", tmp_path / "old")
    model = AutoModelForImageTextToText.from_pretrained(folder).requires_grad_(False)
    for weight in model.model.multi_modal_projector.parameters():
        weight *= -3
    shutil.copytree(folder, tmp_path / "new")
    model.save_pretrained(tmp_path / "new")
    pixels = {
        "data": torch.rand(3072).numpy().tobytes(),
        "shape": [1, 3, 32, 32],
        "dtype": "float32",
    }
    asked = {
        "prompt": [model.config.image_token_id] * 16 + [1],
        "mm_inputs": {"pixel_values": pixels},
    }
    with worker(folder) as own:
        before = own.answer(**asked)
        own.update(model.state_dict())
        assert own.answer(**asked) == fresh_answer(tmp_path / "new", **asked) != before


def test_sim_has_a_version_but_no_tensors(new):
    with worker("sim") as own:
        assert failure(own.update, new[1]) == (StatusCode.FAILED_PRECONDITION, "sim has no tensors")
        own.answer()
        own.admin.SetWeightVersion(pb.SetWeightVersionRequest(version="v2"))
        call = own.start()
        assert (completes(call)[0].cached_tokens, versions(call)) == (32, "v2")
