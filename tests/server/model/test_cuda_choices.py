"""What the server decides for a GPU, with torch's answers about the GPU stood in for."""

import json
from types import SimpleNamespace

import pytest
import torch

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.backend import GroupOptions
from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.model import device as devices
from sglang_ref_server.model.runner import pool_sizer
from sglang_ref_server.model.updates import hot_swap
from sglang_ref_server.worker.control.groups import Groups
from sglang_ref_server.worker.errors import CallError
from tests.support import foreign
from tests.support.checkpoints import edit_json
from tests.support.gguf_files import tiny_gguf

CUDA, GB = torch.device("cuda"), 10**9
TOKEN_BYTES = 131072  # This is Llama 3 8B's.


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(free=80 * GB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (gpu.free, 80 * GB))
    monkeypatch.setattr(devices, "name_ops", lambda *_: "torch")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    yield gpu
    torch.backends.cuda.enable_cudnn_sdp(True)


def forecast(model, **flags):
    config = ServerConfig(model_path=str(model), device="cuda", dry_run=True, **flags)
    return Assembler(config).forecast


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"dtype": "bfloat16"}, torch.bfloat16),
        ({"torch_dtype": "bfloat16"}, torch.bfloat16),
        ({"dtype": "float16", "model_type": "gemma2"}, torch.float16),
        ({"dtype": "float32"}, torch.float16),
        ({"dtype": None}, torch.float16),
        ({"dtype": ["bfloat16"]}, torch.float16),
        ({"dtype": "float32", "model_type": "gemma"}, torch.bfloat16),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma2"}}, torch.bfloat16),
        ({"dtype": "bfloat16", "text_config": {}}, torch.bfloat16),
        ({"dtype": "float32", "text_config": {"dtype": "bfloat16"}}, torch.bfloat16),
        ({"dtype": "bfloat16", "quantization_config": {"quant_method": "fp8"}}, torch.bfloat16),
        ({"quantization_config": {"quant_method": "fp8"}}, torch.float16),
        ({"quantization_config": {"quant_method": "mxfp4"}}, torch.bfloat16),
    ],
    ids=str,
)
def test_the_default_type_is_sglangs(values, expected, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert devices.choose_weight_type("auto", CUDA, tmp_path) == expected
    assert devices.choose_weight_type("float32", CUDA, tmp_path) == torch.float32
    assert devices.choose_weight_type("auto", torch.device("cpu"), tmp_path) is None


@pytest.mark.thorough
def test_a_dry_run_names_that_type_on_both_paths_and_for_gguf(gpu, checkpoint, tmp_path):
    other = foreign.write_causal("gpt2", tmp_path / "gpt2")
    models = checkpoint("llama"), checkpoint("qwen3"), other, tiny_gguf(tmp_path / "tiny.gguf")
    types = [forecast(model).facts["dtype"] for model in models]
    assert types == ["float16", "bfloat16", "float16", "float16"]
    edit_json(other / "config.json", {"dtype": "bfloat16"})
    assert forecast(other).facts["dtype"] == "bfloat16"


def test_cudnn_does_no_attention_and_rounds_no_float32(gpu):
    devices.choose_device("cpu")
    assert torch.backends.cuda.cudnn_sdp_enabled()
    devices.choose_device("cuda")
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("workers", [1, 2, 4])
@pytest.mark.parametrize("state_bytes", [0, 50 << 20])
def test_workers_get_equal_pools_and_all_their_weights_fit(gpu, workers, state_bytes):
    size_pool, pools = pool_sizer(ServerConfig(model_path="any", workers=workers)), []
    for _ in range(workers):
        gpu.free -= 16 * GB
        pools.append(pool := size_pool(CUDA, 8192, TOKEN_BYTES, 16 * GB, state_bytes))
        gpu.free -= pool.tokens * TOKEN_BYTES + pool.state_slots * state_bytes
    assert pools == [pool] * workers
    assert gpu.free == pytest.approx(0.2 * (80 - 16 * workers) * GB, rel=0.01)


def test_a_pool_that_would_leave_no_room_for_the_next_worker_is_refused(gpu):
    alone = forecast("tiny")
    gpu.free = 2 * alone.weight_bytes + 8192 * alone.token_bytes
    assert forecast("tiny", workers=2, max_total_tokens=4096).size_pool(alone.weight_bytes)
    with pytest.raises(StartupError, match="free memory holds 4096"):
        forecast("tiny", workers=2, max_total_tokens=4097).size_pool(alone.weight_bytes)


def test_a_group_is_on_nccl_by_default_and_may_be_on_gloo():
    on_gpu, on_cpu = (Groups(ServerConfig(model_path="any"), each) for each in ("cuda:1", "cpu"))
    assert [on_gpu.choose_backend(each) for each in ("", "gloo")] == ["nccl", "gloo"]
    assert on_cpu.choose_backend("") == "gloo"
    for groups, backend in ((on_gpu, "mpi"), (on_cpu, "nccl")):
        with pytest.raises(CallError, match="backend"):
            groups.choose_backend(backend)


@pytest.mark.parametrize(("backend", "device"), [("nccl", "cuda"), ("gloo", "cpu")])
def test_a_rank_on_gloo_leaves_the_gpu_alone(backend, device, monkeypatch):
    monkeypatch.setattr(hot_swap, "Group", lambda _, device: device)
    swapper = hot_swap.HotSwapper(SimpleNamespace(shapes={}, disk_shapes={}), CUDA, torch.half)
    place = {"name": "", "host": "127.0.0.1", "port": 1, "rank": 1, "world_size": 2}
    assert swapper.join(GroupOptions(**place, timeout_s=1, backend=backend)) == device
