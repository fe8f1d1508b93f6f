import errno
import itertools
import json
import resource
from pathlib import Path
from unittest import mock

import grpc
import pytest
import torch
from grpc import StatusCode

from sglang_ref_server import memory
from sglang_ref_server.model import device as devices
from sglang_ref_server.model.llama.model import LlamaModel
from sglang_ref_server.model.ops.torch_ops import TorchOps
from sglang_ref_server.model.updates import hot_swap
from sglang_scheduler import AdminClient, SchedulerClient, ServerError
from tests.support import foreign
from tests.support.servers import eventually, spawn
from tests.support.training import PROMPT, as_bytes, fresh_answer, pb, trained, worker
from tests.support.upstream import completes, refusal

pytestmark = pytest.mark.thorough

WEIGHTS, KV = pb.MemoryRequest(weights=True), pb.MemoryRequest(kv_cache=True)
BOTH = pb.MemoryRequest(weights=True, kv_cache=True)


@pytest.mark.parametrize("part", [WEIGHTS, KV, BOTH], ids=["weights", "kv", "both"])
@pytest.mark.parametrize("kind", ["native", "torch", "transformers", "sim"])
def test_open_requests_wait_and_new_ones_are_refused(tmp_path, kind, part):
    models = {"transformers": lambda: foreign.write_causal("gpt2", tmp_path), "sim": lambda: "sim"}
    model = models.get(kind, lambda: "tiny")()
    with worker(model, ops="torch" if kind == "torch" else "auto") as own:
        expected = own.answer(max_new_tokens=100)
        (call,) = own.midway([PROMPT], max_new_tokens=100)
        for _ in range(2):
            own.admin.ReleaseMemory(part)
        own.resume()
        state = own.state()
        assert (state.weights_released, state.kv_cache_released) == (part.weights, part.kv_cache)
        assert (state.cached_pages == 0) == part.kv_cache
        assert "released its memory" in refusal(own.start(), StatusCode.UNAVAILABLE)
        assert own.state().steps == state.steps
        own.admin.ResumeMemory(BOTH)
        assert completes(call)[0].output_ids == expected.output_ids


def test_the_order_that_trainers_use(tiny, tmp_path):
    state = trained(tiny.deployment.tokenizer_folder, tmp_path)
    with worker() as own:
        own.answer()
        own.admin.ReleaseMemory(BOTH)
        with pytest.raises(grpc.RpcError, match="call ResumeMemory first"):
            own.update(state)
        own.admin.ResumeMemory(WEIGHTS)
        own.update(state)
        own.admin.ResumeMemory(KV)
        assert own.answer() == fresh_answer(tmp_path)


def test_without_room_on_disk_it_goes_on_serving(monkeypatch):
    monkeypatch.setattr(hot_swap.tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b", 0))  # noqa: SIM115
    with worker() as own:
        assert own.admin.ReleaseMemory.future(WEIGHTS).code() is StatusCode.RESOURCE_EXHAUSTED
        assert own.answer() == fresh_answer("tiny")


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't allocate memory")])
def test_a_read_that_runs_out_of_memory_is_refused_and_the_server_goes_on(monkeypatch, error):
    name = pb.GetWeightRequest(name="model.norm.weight")
    with worker() as own:
        monkeypatch.setattr(hot_swap, "as_raw", failing(error))
        checksum = own.admin.GetWeightsChecksum.future(pb.GetWeightsChecksumRequest())
        assert checksum.code() is StatusCode.RESOURCE_EXHAUSTED
        assert "no room" in refusal(own.admin.GetWeight(name), StatusCode.RESOURCE_EXHAUSTED)
        assert own.answer() == fresh_answer("tiny")


def test_a_swap_that_fails_midway_never_serves_mixed_weights(tiny, tmp_path, monkeypatch):
    state = trained(tiny.deployment.tokenizer_folder, tmp_path)
    with worker() as own:
        monkeypatch.setattr(LlamaModel, "prepare_weights", lambda *_: failing(MemoryError()))
        with pytest.raises(grpc.RpcError, match="the engine crashed"):
            own.update(state)
        eventually(lambda: own.server.worker.engine.crashed)


@pytest.mark.parametrize("part", [WEIGHTS, KV], ids=["weights", "kv"])
def test_a_release_that_fails_midway_never_serves_without_the_memory(monkeypatch, part):
    with worker() as own:
        monkeypatch.setattr(hot_swap, "_return_memory", failing(RuntimeError("after the drop")))
        with pytest.raises(grpc.RpcError, match="the engine crashed"):
            own.admin.ReleaseMemory(part)
        eventually(lambda: own.server.worker.engine.crashed)


def checksum(own):
    return own.admin.GetWeightsChecksum(pb.GetWeightsChecksumRequest()).sha256


def fail_call(patch, owner, name, number, error):
    real, calls = getattr(owner, name), itertools.count(1)
    patch.setattr(
        owner, name, lambda *given: (failing(error) if next(calls) == number else real)(*given)
    )


@pytest.mark.parametrize("kind", ["native", "torch", "as on a GPU"])
def test_a_swap_that_runs_out_of_memory_halfway_changes_nothing(
    checkpoint, tmp_path, monkeypatch, kind
):
    folder = checkpoint("llama-biases" if kind == "as on a GPU" else "llama-tied-bf16")
    state = trained(folder, tmp_path, dtype=torch.bfloat16)
    if kind == "as on a GPU":
        monkeypatch.setattr(devices, "choose_ops", lambda _, at, __: TorchOps(at, torch.bfloat16))
    flags = {"ops": "torch" if kind == "torch" else "auto", "disable_radix_cache": True}
    with worker(folder, **flags) as own:
        before = own.answer(), checksum(own), "default"
        for number, error in [(4, OSError(errno.ENOMEM, "no")), (len(state) - 1, MemoryError())]:
            with monkeypatch.context() as patch, pytest.raises(grpc.RpcError, match="no room"):
                fail_call(patch, hot_swap.Staged, "read", number, error)
                own.update(state)
            assert (own.answer(), checksum(own), own.state().weight_version) == before
        with monkeypatch.context() as patch:
            if kind == "as on a GPU":  # There the swap must not make a second copy.
                patch.setattr(TorchOps, "linear", failing(MemoryError()))
            own.update(state)
        assert own.answer() == fresh_answer(tmp_path, flags=flags) != before[0]


@pytest.mark.parametrize("kind", ["llama-tied-bf16", "gpt2"])
def test_the_checksum_for_peers_is_taken_before_the_swap(
    checkpoint, other, tmp_path, monkeypatch, kind
):
    folder = other(kind) if kind == "gpt2" else checkpoint(kind)
    state = trained(folder, tmp_path)
    with worker(folder, disaggregation_mode="decode") as own:
        before = checksum(own)
        with monkeypatch.context() as patch, pytest.raises(grpc.RpcError, match="no room"):
            fail_call(patch, hot_swap, "as_raw", 5, RuntimeError("std::bad_alloc"))
            own.update(state)
        assert checksum(own) == own.server.worker.engine.load.weights_digest == before
        for names in (["lm_head.weight"], state):
            own.update({name: state[name] for name in names})
            assert checksum(own) == own.server.worker.engine.load.weights_digest != before


def test_what_the_host_has_no_room_for_is_refused_before_it_arrives(tiny, tmp_path, monkeypatch):
    base = tiny.deployment.tokenizer_folder
    data = as_bytes({"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(1, 1)})
    settings = json.dumps({"peft_type": "LORA"})
    adapter = pb.LoadAdapterRequest(name="a", config_json=settings, data=data, is_last=True)
    with worker(allowed_path=(str(base),)) as own:
        monkeypatch.setattr(memory, "available_bytes", lambda: 0)
        for call in (
            lambda: own.update(
                {"model.norm.weight": torch.ones(own.server.deployment.capabilities.hidden_size)}
            ),
            lambda: own.admin.UpdateWeightsFromFolder(
                pb.UpdateWeightsFromFolderRequest(path=str(base))
            ),
            lambda: own.admin.LoadAdapter(iter([adapter])),
        ):
            with pytest.raises(grpc.RpcError, match="no room") as caught:
                call()
            assert caught.value.code() is StatusCode.RESOURCE_EXHAUSTED
        assert own.state().weight_version == "default"


@pytest.mark.parametrize(
    ("kind", "key"), [(resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize")]
)
def test_asking_for_room_never_takes_the_margin_itself(kind, key, tmp_path, monkeypatch):
    """gRPC's threads allocate at any moment, and end the process if they cannot."""
    (tmp_path / "self").mkdir()
    (tmp_path / "self/status").write_text(f"{key}:\t  {100 << 10} kB\n")
    limits, mapped = {kind: 200 << 20}, mock.Mock()
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "mmap", mapped)
    monkeypatch.setattr(resource, "getrlimit", lambda of: [limits.get(of, resource.RLIM_INFINITY)])
    memory.require_room(68 << 20)
    with pytest.raises(MemoryError):
        memory.require_room((68 << 20) + 1)
    assert [call.args[1] for call in mapped.mmap.call_args_list] == [68 << 20]


def test_a_slab_for_packed_weights_leaves_the_margin_alone(monkeypatch):
    from sglang_ref_server.model.ops.native.memory import Arena

    monkeypatch.setattr(memory, "_left_under_own_limits", lambda: 70 << 20)
    with pytest.raises(MemoryError):
        Arena().take(1 << 20)


@pytest.mark.slow
@pytest.mark.parametrize("ops", ["auto", "torch"])
def test_every_admin_call_survives_a_real_limit_on_memory(tmp_path, ops):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8}
    model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=2, **sizes))
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    flags = ["--model-path", tmp_path, "--allowed-path", tmp_path, "--ops", ops, "--device", "cpu"]
    flags += ["--enable-admin", "--skip-tokenizer-init", "--max-total-tokens", 256, "--threads", 2]
    with (
        spawn(*flags) as process,
        SchedulerClient(process.address) as client,
        AdminClient(process.address) as admin,
    ):

        def limit(size):
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (size, resource.RLIM_INFINITY))

        def answer():
            return client.generate([1, 2], max_new_tokens=3, temperature=0).completions[0].token_ids

        calls = [
            lambda: admin.update_weights(model.state_dict()),
            lambda: admin.update_weights_from_folder(tmp_path),
            lambda: admin.get_weight("lm_head.weight"),
            admin.weights_checksum,
            admin.release_memory,
        ]
        expected, codes = answer(), set()
        for spare_mib, call in itertools.product((12, 60, 115, 130), calls):
            status = Path(f"/proc/{process.pid}/status").read_text()
            limit((int(status.split("VmData:")[1].split()[0]) << 10) + (spare_mib << 20))
            try:
                call()
            except ServerError as error:
                codes.add(error.code.name)
            limit(resource.RLIM_INFINITY)
            admin.resume_memory()
            assert answer() == expected
    assert codes == {"RESOURCE_EXHAUSTED"}
