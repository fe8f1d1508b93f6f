"""The RPCs that a trainer calls."""

import socket
from datetime import timedelta

import peft
import pytest
import torch.distributed as dist
from grpc import StatusCode

from tests.support.foreign import write_adapter
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.servers import eventually
from tests.support.sglang_api import PROMPT, answer, error, frames, pb, request, served, status
from tests.support.stores import master_port
from tests.support.training import trained

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def base(checkpoint):
    return checkpoint("llama-biases")


@pytest.fixture
def model(base, tmp_path):
    with served(base, skip_tokenizer_init=True, allowed_path=(str(tmp_path),)) as server:
        yield server


def best(server, **fields):
    meta = answer(server, return_logprob=True, **fields).meta_info
    return meta.output_token_logprobs.entries[0].logprob


def expected(oracle):
    return pytest.approx(oracle.logprobs(PROMPT)[-1].max().item(), abs=TOLERANCE)


def version(server):
    return server.stub.GetModelInfo(pb.GetModelInfoRequest()).weight_version


def waiting_call(server):
    server.stub.PauseGeneration(pb.PauseGenerationRequest(mode="in_place"))
    call = server.stub.Generate(request())
    eventually(lambda: server.worker.engine.load.waiting == 1)
    return call


@pytest.mark.parametrize("mode", [None, "abort", "in_place", "retract"])
def test_a_pause_aborts_unless_its_mode_says_otherwise(sim, mode):
    call = waiting_call(sim)
    assert sim.stub.PauseGeneration(pb.PauseGenerationRequest(mode=mode)).status == "ok"
    assert sim.stub.ContinueGeneration(pb.ContinueGenerationRequest()).status == "ok"
    assert error(call, 499) if mode in (None, "abort") else frames(call)


def test_a_new_version_aborts_by_default(sim):
    call = waiting_call(sim)
    reply = sim.stub.UpdateWeightVersion(pb.UpdateWeightVersionRequest(new_version="v2"))
    assert (reply.success, reply.new_version, version(sim)) == (True, "v2", "v2")
    error(call, 499)


@pytest.mark.parametrize(
    ("rpc", "fields"),
    [
        ("PauseGeneration", {"mode": "wait"}),
        ("UpdateWeightVersion", {"new_version": "a,b"}),
        ("UpdateWeightsFromDisk", {"load_format": "pt"}),
        ("UpdateWeightsFromDisk", {"weight_version": "a,b"}),
        ("InitWeightsUpdateGroup", {"backend": "nccl"}),
        ("BeginWeightUpdate", {"selector": "draft"}),
        ("UpdateWeightsFromDistributed", {"names": ["a"]}),
        ("ReleaseMemoryOccupation", {"tags": {"items": ["all"]}}),
        ("LoadLoraAdapter", {"lora_name": ""}),
        ("StartProfile", {"merge_profiles": True}),
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(sim, rpc, fields):
    message = getattr(pb, f"{rpc}Request")(**fields)
    assert status(getattr(sim.stub, rpc), message).startswith(*fields)


def test_a_trainers_hints_pass_and_are_logged(sim, caplog):
    hints = {"flush_cache": False, "keep_pause": True, "torch_empty_cache": True}
    update = sim.stub.UpdateWeightsFromDisk
    assert update(pb.UpdateWeightsFromDiskRequest(**hints)) == update(
        pb.UpdateWeightsFromDiskRequest()
    )
    assert all(f"ignoring {name}," in caplog.text for name in hints)


def test_a_series_of_updates_opens_once_and_ends_with_a_reset(sim):
    def begin():
        return sim.stub.BeginWeightUpdate(pb.BeginWeightUpdateRequest()).success

    def end():
        return sim.stub.EndWeightUpdate(pb.EndWeightUpdateRequest()).success

    pushed = sim.stub.UpdateWeightsFromDistributed(pb.UpdateWeightsFromDistributedRequest())
    assert not pushed.success and "BeginWeightUpdate" in pushed.message
    assert [end(), begin(), begin(), end(), begin()] == [False, True, False, True, True]
    sim.admin.reset()
    assert not end()


@pytest.mark.parametrize(
    ("tags", "released"),
    [([], (True, True)), (["kv_cache"], (False, True)), (["weights", "cuda_graph"], (True, False))],
)
def test_memory_is_released_by_tag(sim, tags, released):
    sim.stub.ReleaseMemoryOccupation(pb.ReleaseMemoryOccupationRequest(tags={"items": tags}))
    state = sim.admin.state()
    assert (state.weights_released, state.kv_cache_released) == released
    status(sim.stub.Generate, request(), StatusCode.UNAVAILABLE)
    sim.stub.ResumeMemoryOccupation(pb.ResumeMemoryOccupationRequest(tags={"items": tags}))
    assert answer(sim).text


def test_an_update_from_disk_gives_the_new_models_answers(model, base, tmp_path):
    def update(path, **fields):
        message = pb.UpdateWeightsFromDiskRequest(model_path=str(path), **fields)
        return model.stub.UpdateWeightsFromDisk(message)

    trained(base, tmp_path)
    refused = update(tmp_path / "none", weight_version="v1")
    assert not refused.success and refused.message.startswith("model_path: ")
    assert best(model) == expected(Oracle(base)) and version(model) == "default"
    assert update(tmp_path, weight_version="v2").success
    assert best(model) == expected(Oracle(tmp_path)) and version(model) == "v2"
    call = waiting_call(model)
    assert update(tmp_path, abort_all_requests=True).success and version(model) == "v2"
    error(call, 499)


def test_an_adapter_is_loaded_listed_used_and_unloaded(model, base, tmp_path):
    folder, oracle = str(write_adapter(base, tmp_path / "a")), Oracle(base)
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, folder)
    load = pb.LoadLoraAdapterRequest(lora_name="a", lora_path=folder)
    loaded, again = model.stub.LoadLoraAdapter(load), model.stub.LoadLoraAdapter(load)
    assert loaded == pb.LoraUpdateResponse(success=True, loaded_adapters={"a": folder})
    assert not again.success and "loaded already" in again.error_message
    own, card = model.stub.ListModels(pb.ListModelsRequest()).models
    assert (card.id, card.parent) == ("a", own.id)
    assert best(model, lora_path={"value": "a"}) == expected(oracle) != best(model)
    unload = pb.UnloadLoraAdapterRequest(lora_name="a")
    assert [model.stub.UnloadLoraAdapter(unload).success for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_a_profile_is_written(model, tmp_path):
    assert not model.stub.StopProfile(pb.StopProfileRequest()).success
    assert model.stub.StartProfile(pb.StartProfileRequest(output_dir=str(tmp_path))).success
    answer(model)
    assert model.stub.StopProfile(pb.StopProfileRequest()).success
    assert list(tmp_path.rglob("*.json*"))


@pytest.fixture
def port():
    with master_port() as port:
        yield port


@pytest.mark.slow
def test_a_trainer_broadcasts_to_its_group(model, base, port, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    stub, oracle = model.stub, Oracle(base)
    weight = oracle.model.get_parameter(NORM).data.mul_(2)
    place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": 2}
    joined = stub.InitWeightsUpdateGroup.future(
        pb.InitWeightsUpdateGroupRequest(group_name="", **place)
    )
    dist.init_process_group(
        "gloo", f"tcp://127.0.0.1:{port}", timedelta(seconds=60), rank=0, world_size=2
    )
    try:
        assert (
            joined.result().success
            and stub.BeginWeightUpdate(pb.BeginWeightUpdateRequest()).success
        )
        message = pb.UpdateWeightsFromDistributedRequest(
            group_name="",
            names=[NORM],
            dtypes=["float32"],
            shapes=[{"items": weight.shape}],
            weight_version="v3",
        )
        update = stub.UpdateWeightsFromDistributed.future(message)
        dist.broadcast(weight, 0)
        assert update.result().success and stub.EndWeightUpdate(pb.EndWeightUpdateRequest()).success
        unnamed = stub.DestroyWeightsUpdateGroup(pb.DestroyWeightsUpdateGroupRequest())
        assert "no group 'weight_update_group'" in unnamed.message
        leave = pb.DestroyWeightsUpdateGroupRequest(group_name="")
        assert [stub.DestroyWeightsUpdateGroup(leave).success for _ in range(2)] == [True, False]
    finally:
        dist.destroy_process_group()
    assert best(model) == expected(oracle) and version(model) == "v3"
