"""The admin routes that replace and read a real model's tensors."""

import hashlib
import math
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from sglang_ref_server.backend import RawTensor
from sglang_ref_server.http.admin import inspection
from sglang_ref_server.worker import limits
from sglang_scheduler import SchedulerClient
from tests.support.foreign import write_adapter
from tests.support.http import get, post
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.servers import serve
from tests.support.stores import master_port
from tests.support.training import PROMPT, trained

NORM, QUERY = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def base(checkpoint):
    return checkpoint("llama-biases")


@pytest.fixture
def model(base, tmp_path):
    flags = {"skip_tokenizer_init": True, "allowed_path": (str(tmp_path), str(base))}
    with serve(base, http_port=0, enable_admin=True, **flags) as server:
        yield server


def best(server, **options):
    with SchedulerClient(server.address) as client:
        result = client.generate(PROMPT, max_new_tokens=1, temperature=0, logprobs=True, **options)
    return result.completions[0].logprobs[0].logprob


def expected(oracle):
    return pytest.approx(oracle.logprobs(PROMPT)[-1].max().item(), abs=TOLERANCE)


def version(server):
    return server.worker.engine.load.weight_version


def update(server, path, **fields):
    return post(server, "/update_weights_from_disk", {"model_path": str(path), **fields})


def check(server, action, **fields):
    return post(server, "/weights_checker", {"action": action, **fields})


def test_an_update_from_disk_gives_the_new_models_answers(model, base, tmp_path):
    trained(base, tmp_path)
    refused = update(model, tmp_path / "none", weight_version="v1")
    assert refused.status == 400 and refused.message.startswith("model_path: ")
    assert best(model) == expected(Oracle(base)) and version(model) == "default"
    reply = update(model, tmp_path, weight_version="v2").ok()
    assert reply.keys() == refused.json().keys() == {"success", "message", "num_paused_requests"}
    assert best(model) == expected(Oracle(tmp_path)) and version(model) == "v2"
    assert update(model, tmp_path).ok()["success"] and version(model) == "v2"


def test_a_weights_first_rows_are_read_up_to_a_limit(model, base, monkeypatch):
    def read(name, rows):
        return post(model, "/get_weights_by_name", {"name": name, "truncate_size": rows})

    stored = load_file(base / "model.safetensors")
    for name in NORM, QUERY:
        for rows in 0, 3, -1, 10**9:
            assert read(name, rows).ok() == stored[name].tolist()[:rows]
    assert read("nope", 1).message.startswith("name: ")
    monkeypatch.setattr(limits, "WEIGHT_VALUES", stored[QUERY][:2].numel())
    assert len(read(QUERY, 2).ok()) == 2
    assert read(QUERY, 3).status == 400 and read(QUERY, 3).message.startswith("truncate_size: ")


def test_the_checker_notices_weights_that_an_update_left_out(model, base):
    assert "needs a snapshot" in check(model, "compare").message
    first = get(model, "/weights_checker").ok()
    check(model, "snapshot").ok()
    check(model, "reset_tensors", skip_tensor_list=["layers", "embed", "lm_head"]).ok()
    assert check(model, "compare").message.endswith(f"1 weights differ from the snapshot: {NORM}")
    assert check(model, "checksum").ok()["per_engine_checksum"] != first["per_engine_checksum"]
    check(model, "reset_tensors").ok()
    assert check(model, "compare").status == 400 and version(model) == "default"
    update(model, base).ok()
    assert check(model, "compare").ok()["success"] and check(model, "checksum").ok() == first


def test_a_raw_checksum_is_the_sha256_of_a_tensors_bytes(model, base):
    data = load_file(base / "model.safetensors")[QUERY].view(torch.uint8).numpy()
    (rank,) = check(model, "raw_checksum", names=[QUERY]).ok()["ranks"]
    assert rank["checksums"] == {QUERY: hashlib.sha256(data).hexdigest()}
    assert check(model, "raw_checksum", names=["nope"]).message.startswith("names: ")


def test_an_adapter_is_loaded_used_and_unloaded(model, base, tmp_path):
    folder, oracle = str(write_adapter(base, tmp_path / "a")), Oracle(base)
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, folder)
    body = {"lora_name": "a", "lora_path": folder}
    assert post(model, "/load_lora_adapter", body).ok()["loaded_adapters"] == {"a": folder}
    assert "loaded already" in post(model, "/load_lora_adapter", body).json()["error_message"]
    assert best(model, lora_id="a") == expected(oracle) != best(model)
    assert [post(model, "/unload_lora_adapter", body).status for _ in range(2)] == [200, 400]


def test_a_profile_is_written(model, tmp_path):
    assert post(model, "/stop_profile").status == 500
    assert post(model, "/start_profile", {"output_dir": "/"}).status == 400
    assert post(model, "/start_profile", {"output_dir": str(tmp_path)}).status == 200
    best(model)
    assert post(model, "/stop_profile").status == 200
    assert list(tmp_path.rglob("*.json*"))


def test_a_trainer_broadcasts_tensors_and_flat_buckets_without_a_begin(model, base, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    oracle, group = Oracle(base), {"group_name": ""}

    def push(flatten, cut=0, **fields):
        norm, query = (oracle.model.get_parameter(name).data.mul_(2) for name in (NORM, QUERY))
        oracle._forward.cache_clear()
        sent = [norm.copy_(norm.bfloat16()).bfloat16(), query]
        specs = {"dtypes": ["bfloat16", "float32"], "shapes": [each.shape for each in sent]}
        body = {"names": [NORM, QUERY], **specs, **group, **fields}
        if flatten:
            body["load_format"] = "flattened_bucket"
            bucket = torch.cat([each.flatten().view(torch.uint8) for each in sent])
            sent = [bucket[: len(bucket) - cut]]
        reply = pool.submit(post, model, "/update_weights_from_distributed", body)
        for tensor in sent:
            dist.broadcast(tensor, 0)
        return reply.result()

    with ThreadPoolExecutor(1) as pool, master_port() as port:
        place = {"master_address": "127.0.0.1", "master_port": str(port), "rank_offset": 1}
        body = {**place, **group, "world_size": 2}
        joined = pool.submit(post, model, "/init_weights_update_group", body)
        dist.init_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=60), rank=0, world_size=2
        )
        try:
            joined.result().ok()
            for flatten in False, True:
                push(flatten, weight_version=f"flat={flatten}").ok()
                assert best(model) == expected(oracle) and version(model) == f"flat={flatten}"
            before = best(model)
            assert "not finite" in push(True, cut=8).message and best(model) == before
            post(model, "/destroy_weights_update_group", group).ok()
        finally:
            dist.destroy_process_group()


@pytest.mark.parametrize("huge", [10**400, -(10**400)], ids=["high", "low"])
def test_a_number_beyond_any_float_is_refused_by_name(model, huge):
    place = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
    for path, body, name in [
        *(("/init_weights_update_group", place, name) for name in list(place)[1:]),
        ("/start_profile", {}, "num_steps"),
        ("/slow_down", {}, "forward_sleep_time"),
    ]:
        reply = post(model, path, body | {name: huge})
        assert reply.status == 400 and reply.message.startswith((name, "body")), reply.text


def test_a_weight_that_has_diverged_is_still_json():
    values = RawTensor(struct.pack("<3f", 1, math.nan, math.inf), (1, 3), "float32")
    assert inspection._as_json(values) == b"[[1.0,null,null]]"
