"""FP8 and MXFP4 checkpoints give the weights and the answers of transformers' dequantisation."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from sglang_ref_server.backend import InputError
from sglang_ref_server.config import StartupError
from sglang_ref_server.model.stored import index_tensors
from sglang_ref_server.model.transfer import as_raw
from tests.support import zoo
from tests.support.answers import ask_together
from tests.support.checkpoints import edit_json
from tests.support.servers import serve
from tests.support.zoo_checks import Reference, text_prompts

pytestmark = pytest.mark.thorough
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
UP = "model.layers.0.mlp.up_proj.weight"


def rewrite(source, folder, settings, convert):
    shutil.copytree(source, folder)
    tensors = {}
    torch.manual_seed(0)
    for name, weight in load_file(source / "model.safetensors").items():
        tensors |= convert(name, weight) or {name: weight}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", {"quantization_config": settings})
    return folder


def to_blocks(name, weight):
    if name.endswith("_proj.weight"):
        tiles = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 16))
        scale = tiles.abs().amax((1, 3), keepdim=True) / 448
        values = (tiles / scale).reshape(weight.shape).to(torch.float8_e4m3fn)
        return {name: values, f"{name}_scale_inv": scale[:, 0, :, 0].contiguous()}


def to_mxfp4(name, weight):
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        experts, inputs, outputs = weight.shape
        grid = (experts, outputs, inputs // 32)
        return {
            f"{name}_blocks": torch.randint(256, (*grid, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(120, 124, grid, dtype=torch.uint8),
        }


def dequantised_by_transformers(folder, settings):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, **options)
    return model.float()


def check(server, model):
    prompts, reference = text_prompts(), Reference(None, model)
    answers = ask_together(server, [prompt.request() for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        reference.check(prompt, answer)


def held(weights, name):
    raw = weights.read(name)
    return torch.frombuffer(bytearray(raw.data), dtype=torch.float32).view(raw.shape)


@pytest.mark.parametrize(
    ("kind", "settings", "convert", "theirs"),
    [
        ("qwen3", FP8, to_blocks, FineGrainedFP8Config(dequantize=True)),
        ("qwen3_moe", FP8, to_blocks, FineGrainedFP8Config(dequantize=True)),
        ("glm4_moe", FP8, to_blocks, FineGrainedFP8Config(dequantize=True)),
        ("gpt_oss", MXFP4, to_mxfp4, Mxfp4Config(dequantize=True)),
    ],
    ids=["fp8-own-pass", "fp8-own-experts", "fp8-experts", "mxfp4"],
)
def test_weights_and_answers_are_those_of_transformers(kind, settings, convert, theirs, tmp_path):
    folder = rewrite(zoo.folder(kind), tmp_path / "model", settings, convert)
    model = dequantised_by_transformers(folder, theirs)
    with serve(folder) as server:
        check(server, model)
        assert (server.deployment.backend["ops"] == "transformers") == (
            kind in ("glm4_moe", "gpt_oss")
        )
        weights = server.deployment.capabilities.weights
        for name, expected in model.named_parameters():
            assert torch.equal(held(weights, name), expected), name
        quantised = weights.checksum()
        name, weight = next(model.named_parameters())
        with pytest.raises(InputError, match=f"{name} is FP8"):
            weights.stage({name: as_raw(weight.detach().to(torch.float8_e4m3fn))})

        for source, is_same in ((zoo.folder(kind), False), (folder, True)):
            weights.prepare_swap(weights.stage_folder(source), with_checksum=False).commit()
            assert (weights.checksum() == quantised) == is_same
        edit_json(folder / "config.json", {"quantization_config": {"quant_method": "gptq"}})
        with pytest.raises(InputError, match="quantised with GPTQ"):
            weights.stage_folder(folder)


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, "symmetric": True, **weights}}
    layout = {"format": "float-quantized", "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", **layout}


def one_weight(folder, settings, tensors):
    (folder / "config.json").write_text("{}")
    edit_json(folder / "config.json", {"quantization_config": settings})
    save_file(tensors, folder / "model.safetensors")
    return index_tensors(folder)


@pytest.mark.parametrize(
    ("settings", "shape", "grid", "scale_at"),
    [
        (FP8, (20, 40), (2, 2), lambda row, column: (row // 16, column // 32)),
        (FP8, (3, 20, 40), (3, 2, 2), lambda e, row, column: (e, row // 16, column // 32)),
        ({"quant_method": "fp8"}, (5, 5), (), lambda *_: ()),
        ({"quant_method": "fp8"}, (3, 3, 3), (3,), lambda expert, *_: expert),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, (5, 4), (1,), lambda *_: 0),
        ({"quant_method": "fbgemm_fp8"}, (5, 5), (5, 1), lambda row, _: (row, 0)),
        (compressed(strategy="channel"), (5, 5), (5,), lambda row, _: row),
        (compressed(strategy="group", group_size=4), (2, 8), (2, 2), lambda r, c: (r, c // 4)),
        (compressed(block_structure=[2.0, 3]), (4, 5), (2, 2), lambda r, c: (r // 2, c // 3)),
    ],
)
def test_each_weight_is_multiplied_by_its_own_scale(settings, shape, grid, scale_at, tmp_path):
    torch.manual_seed(0)
    values, scales = torch.randn(shape).to(torch.float8_e4m3fn), torch.rand(grid).bfloat16()
    tensors = {UP: values, f"{UP}_scale": scales, "mlp.up_proj.input_scale": torch.ones(1)}
    (stored,) = one_weight(tmp_path, settings, tensors).values()
    found, values = stored.read(), values.float()
    for place in map(tuple, torch.ones(shape).nonzero().tolist()):
        assert found[place].item() == values[place].item() * scales[scale_at(*place)].item()


@pytest.mark.parametrize(
    ("settings", "tensors", "reason"),
    [
        (FP8, {UP: torch.float8_e4m3fn}, "needs one scale"),
        (FP8, {UP: torch.float8_e4m3fn, f"{UP}_scale_inv": torch.int32}, "fits neither"),
        (FP8, {UP: torch.int8, f"{UP}_scale_inv": torch.float32}, "is I8 and not FP8"),
        (MXFP4, {"down_proj_blocks": torch.uint8}, "a byte for each block in down_proj_scales"),
    ],
)
def test_tensors_that_do_not_fit_the_format_are_refused(settings, tensors, reason, tmp_path):
    tensors = {name: torch.zeros(4, 4, dtype=dtype) for name, dtype in tensors.items()}
    with pytest.raises(StartupError, match=re.escape(reason)):
        one_weight(tmp_path, settings, tensors)
