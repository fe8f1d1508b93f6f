"""A format that is not served is refused by its name, from config.json alone."""

import json
import re

import pytest

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.checkpoint import tiny
from sglang_ref_server.config import ServerConfig, StartupError


def compressed(layout, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def refusal(folder, **settings):
    (folder / "config.json").write_text(json.dumps({**tiny.CONFIG, **settings}))
    with pytest.raises(StartupError) as failure:
        Assembler(ServerConfig(model_path=str(folder)))
    return str(failure.value)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "AWQ"),
        ({"quant_method": "gptq"}, "GPTQ"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "ModelOpt NVFP4"),
        ({"quant_method": "new\nline"}, r"'new\nline'"),
        (compressed("nvfp4-pack-quantized"), "compressed-tensors NVFP4-pack-quantized"),
        (compressed("naive-quantized", type="int", num_bits=8), "compressed-tensors int8"),
    ],
)
def test_other_formats_are_refused_by_name(settings, name, tmp_path):
    assert f"quantised with {name}, " in refusal(tmp_path, quantization_config=settings)
    assert name in refusal(tmp_path, text_config={"quantization_config": settings})


def test_a_format_that_only_nvidias_own_file_states_is_refused(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert "quantised with ModelOpt NVFP4" in refusal(tmp_path)


@pytest.mark.parametrize("size", [[0, 128], [128], "128", [1.5, 2]])
def test_an_impossible_block_size_is_refused(size, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": size}
    assert re.search("block size .* two positive", refusal(tmp_path, quantization_config=settings))
