"""A dry run says what the start will do, and the start refuses only what cannot fit."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
from click.testing import CliRunner

from sglang_ref_server import logs, memory
from sglang_ref_server.assemble import Assembler
from sglang_ref_server.checkpoint.tiny import tokenizer
from sglang_ref_server.cli import main
from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.dry_run import report
from sglang_ref_server.model import device as devices
from tests.support import zoo
from tests.support.checkpoints import edit_json
from tests.support.gguf_files import tiny_gguf

thorough = pytest.mark.thorough
UNLIKE = ("deepseek_v32", "gemma3", "mamba2", "nemotron_h")  # Their caches differ the most.


def configured(model, **flags):
    return ServerConfig(model_path=str(model), device="cpu", threads=1, dry_run=True, **flags)


def start(config):
    config = replace(config, dry_run=False)
    return Assembler(config).build(config)[1]


def rows(config):
    return dict(re.findall(r"(?m)^([^:\n]+): +(.*)", "\n".join(report(config))))


def without_weights(folder, config):
    folder.joinpath("config.json").write_text(json.dumps(config))
    folder.joinpath("model.safetensors").touch()
    for name, text in tokenizer.files().items():
        (folder / name).write_bytes(text.encode())
    return folder


def assert_foreseen(config, tolerance=0.0):
    forecast, real = Assembler(config).forecast, start(config)
    pool = forecast.check(config, forecast.weight_bytes)
    assert (forecast.facts, forecast.context_length) == (real.backend, real.context_length)
    assert forecast.generates == real.capabilities.generates
    assert forecast.weight_bytes == pytest.approx(real.capacity.weight_bytes, rel=tolerance)
    assert forecast.least_weight_bytes <= real.capacity.weight_bytes
    assert forecast.token_bytes == real.capacity.token_bytes
    assert forecast.state_bytes == real.capacity.state_bytes
    assert pool.abilities == real.capacity.abilities


@pytest.mark.parametrize("flags", [{}, {"dtype": "bfloat16"}], ids=str)
def test_tiny_is_foreseen(flags):
    assert_foreseen(configured("tiny", **flags), tolerance=0.1)  # The kernels pad their rows.


@thorough
@pytest.mark.parametrize("ops", ["auto", "torch"])
@pytest.mark.parametrize("recipe", ["llama", "llama-tied-bf16", "qwen3", "gemma3", "qwen3-moe"])
def test_our_own_families_are_foreseen(checkpoint, recipe, ops):
    assert_foreseen(configured(checkpoint(recipe), ops=ops), tolerance=0.2)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=thorough if kind in UNLIKE else pytest.mark.slow)
        for kind in sorted(zoo.FAMILIES.keys() - {"qwen3", "qwen3_moe"})
    ],
)
def test_the_zoo_is_foreseen_to_the_byte(kind):
    assert_foreseen(configured(zoo.folder(kind)))


def test_the_command_reports_and_leaves_the_port_alone(monkeypatch):
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr("os.environ", dict(os.environ))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = ["--dry-run", "--port", str(busy.getsockname()[1]), "--model-path"]
        served = CliRunner().invoke(main, [*flags, "sim", "--sim-recurrent"])
        monkeypatch.setattr(memory, "available_bytes", lambda: 1024)
        refused = CliRunner().invoke(main, [*flags, "tiny", "--device", "cpu"])
    assert (served.exit_code, refused.exit_code) == (0, 1)
    assert re.search(r"(?s)ops=sim.*recurrent: +yes.*sim will be served", served.output)
    assert re.search(r"(?s)weights: .*free memory: +1.0 KiB.*does not fit", refused.output)


def test_each_worker_has_weights_of_its_own(monkeypatch):
    size = Assembler(configured("tiny")).forecast.weight_bytes
    monkeypatch.setattr(memory, "available_bytes", lambda: size * 5 // 2)
    assert "for 2 workers" in rows(configured("tiny", workers=2))["weights"]
    with pytest.raises(StartupError, match=r"for 3 workers, but .* try --workers 2"):
        rows(configured("tiny", workers=3))


def test_a_q8_0_model_is_judged_by_its_packed_size(tmp_path, monkeypatch):
    config = configured(tiny_gguf(tmp_path / "tiny.gguf"))
    assert_foreseen(config, tolerance=0.1)
    size = Assembler(config).forecast.weight_bytes
    assert size < Assembler(replace(config, dtype="float32")).forecast.weight_bytes / 3
    monkeypatch.setattr(memory, "available_bytes", lambda: size * 3 // 4)
    with pytest.raises(StartupError, match="does not fit") as refusal:
        start(config)
    assert "--dtype" not in str(refusal.value)


def test_a_quantised_model_is_judged_by_its_unpacked_size(tmp_path, monkeypatch):
    config = configured(tiny_gguf(tmp_path / "tiny.gguf", "Q4_0"))
    assert_foreseen(config, tolerance=0.1)
    size = Assembler(config).forecast.weight_bytes
    monkeypatch.setattr(memory, "available_bytes", lambda: size * 3 // 4)
    for attempt in (rows, start):
        with pytest.raises(StartupError, match=r"does not fit.*--dtype bfloat16"):
            attempt(config)


@pytest.mark.parametrize(("spare", "for_pools"), [(4096, 1 << 30), (1 << 40, 4096)])
def test_a_pool_is_judged_by_the_figure_that_the_load_uses(spare, for_pools, monkeypatch):
    """A nearly full container still grants a pool, and swap holds weights but no pool."""
    config = configured("tiny", max_total_tokens=4096)
    size = Assembler(config).forecast.weight_bytes
    monkeypatch.setattr(devices, "most_free_bytes", lambda _: size + spare)
    monkeypatch.setattr(devices, "free_bytes", lambda *_: for_pools)
    for attempt in (rows, start):
        if for_pools > spare:
            assert attempt(config)
        else:
            with pytest.raises(StartupError, match="free memory holds"):
                attempt(config)


@pytest.mark.parametrize("limited", ["", "system.slice", "system.slice/a.service"])
@pytest.mark.parametrize(
    ("controller", "file", "key"),
    [("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")],
)
def test_the_limit_of_each_enclosing_cgroup_counts(
    controller, file, key, limited, tmp_path, monkeypatch
):
    files = {
        "meminfo": "MemAvailable: 900 kB\nSwapFree: 0 kB\n",
        "self/cgroup": f"5:cpu:/other\n4:{controller}:/system.slice/a.service\n",
        f"./{controller}/{limited}/{file}": "5000\n",
        f"./{controller}/{limited}/memory.stat": f"file 3000\n{key} 1000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.available_bytes() == 4000


@thorough
def test_the_start_does_not_trust_the_type_in_config_json(checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "model")
    size = start(configured(folder)).capacity.weight_bytes
    edit_json(folder / "config.json", {"dtype": "float32"})
    monkeypatch.setattr("sglang_ref_server.model.device.most_free_bytes", lambda _: size * 3 // 2)
    assert start(configured(folder)).capacity.weight_bytes == size


@thorough
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"speculative_algorithm": "NGRAM"}, "--speculative-algorithm cannot work"),
        ({"disaggregation_mode": "decode"}, "--disaggregation-mode cannot work"),
        ({"enable_return_routed_experts": True}, "needs a mixture of experts"),
        ({"context_length": 513}, "the model has 512 positions"),
        ({"max_total_tokens": 2**31 - 1}, "free memory holds"),
        ({"ops": "triton"}, "runs on transformers"),
    ],
)
def test_flags_that_the_start_refuses_are_refused_alike(flags, reason):
    for attempt in (rows, start):
        with pytest.raises(StartupError, match=reason):
            attempt(configured(zoo.folder("lfm2"), **flags))


@thorough
def test_deepseek_v3_at_full_size(tmp_path, monkeypatch):
    """transformers' defaults are those of the published model, with 671 billion parameters."""
    settings = {"model_type": "deepseek_v3", "quantization_config": {"quant_method": "fp8"}}
    config = configured(without_weights(tmp_path, settings))
    assert round(Assembler(config).forecast.weight_bytes / 4e9) == 671
    with pytest.raises(StartupError, match=r"its weights take 2\.4 TiB"):
        start(config)
    monkeypatch.setattr(memory, "available_bytes", lambda: 1 << 43)
    monkeypatch.setattr(devices, "free_bytes", lambda *_: 1 << 40)
    assert rows(config).items() >= {"quantisation": "FP8", "recurrent": "no"}.items()


@thorough
def test_our_own_path_is_foreseen_without_transformers():
    hidden = "import sys; sys.modules['transformers'] = None; import sglang_ref_server.__main__"
    command = [sys.executable, "-c", hidden, "--model-path", "tiny", "--dry-run"]
    assert "can still refuse" in subprocess.check_output(command, text=True)
