"""Keys of config.json, generation_config.json and adapter_config.json that change the output."""

import dataclasses
import shutil

import peft
import pytest
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.backend import InputError
from sglang_ref_server.checkpoint import lora_settings
from sglang_ref_server.config import ServerConfig, StartupError
from sglang_scheduler import SchedulerClient
from tests.support import foreign, servers
from tests.support.answers import ask
from tests.support.checkpoints import edit_json, random_prompts
from tests.support.oracle import TOLERANCE, Oracle, largest_error

PROMPTS = random_prompts(9, 12)


def load(folder, **flags):
    config = ServerConfig(model_path=str(folder), device="cpu", **flags)
    return Assembler(config).build(config)[1]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["is_causal", "use_bidirectional_attention"])
def test_a_decoder_that_sees_later_tokens_embeds_but_does_not_generate(
    own_checkpoint, tmp_path, key
):
    is_llama = key == "is_causal"
    folder = own_checkpoint() if is_llama else foreign.write_causal("gemma3_text", tmp_path)
    edit_json(folder / "config.json", {key: not is_llama})
    oracle = AutoModel.from_pretrained(folder)
    last = torch.stack([oracle(torch.tensor([ids]))[0][0, -1] for ids in PROMPTS])
    with (
        servers.serve(folder, is_embedding=True) as server,
        SchedulerClient(server.address) as client,
    ):
        assert largest_error(client.embed(PROMPTS), torch.nn.functional.normalize(last)) < 1e-4
    with pytest.raises(StartupError, match=key):
        load(folder)


def test_the_config_may_name_the_weights(own_checkpoint):
    folder = own_checkpoint()
    tensors = load_file(folder / "model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, folder / "other.safetensors")
    edit_json(folder / "config.json", {"transformers_weights": "other.safetensors"})
    with servers.serve(folder) as server:
        assert Oracle(folder).check(ask(server, PROMPTS[0], 2)) < TOLERANCE
    edit_json(folder / "config.json", {"transformers_weights": "../other.safetensors"})
    with pytest.raises(StartupError, match="transformers_weights"):
        load(folder)


def test_settings_for_single_layers_leave_our_own_forward_pass(own_checkpoint):
    folder = own_checkpoint()
    edit_json(folder / "config.json", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}})
    with pytest.raises(StartupError, match="transformers"):
        load(folder, ops="native-portable")


def test_generation_settings_that_no_caller_is_told_of_are_logged(own_checkpoint, caplog):
    folder = own_checkpoint()
    edit_json(folder / "generation_config.json", {"top_k": 20, "num_beams": 1, "do_sample": True})
    load(folder)
    assert "inherit" not in caplog.text
    edit_json(folder / "generation_config.json", {"suppress_tokens": [1], "do_sample": False})
    load(folder)
    assert "inherit suppress_tokens, do_sample from generation_config.json" in caplog.text
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", {"temperature": 0.5, "top_k": 50})
    load(folder)
    assert "inherit temperature from config.json" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["silu", "gelu"], ids=["own", "transformers"])
def test_an_adapter_beside_the_weights_needs_a_name(own_checkpoint, tmp_path, activation):
    folder = own_checkpoint()
    edit_json(folder / "config.json", {"hidden_act": activation})
    base, adapter = Oracle(folder), foreign.write_adapter(folder, tmp_path / "adapter")
    shutil.copytree(adapter, folder, dirs_exist_ok=True)
    with pytest.raises(StartupError, match=r"adapter_config\.json"):
        load(folder)
    with servers.serve(folder, lora_paths=(f"a={folder}",)) as server:
        assert base.check(ask(server, PROMPTS[0], 2)) < TOLERANCE


@pytest.mark.parametrize(
    "settings", [{"init_lora_weights": "mica"}, {"velora_config": {}}], ids=str
)
def test_a_variant_that_differs_only_in_training_is_served(checkpoint, tmp_path, settings):
    folder, oracle = checkpoint("llama"), Oracle(checkpoint("llama"))
    edit_json(foreign.write_adapter(folder, tmp_path) / "adapter_config.json", settings)
    oracle.model = peft.PeftModel.from_pretrained(oracle.model, tmp_path)
    with servers.serve(folder, lora_paths=(f"a={tmp_path}",)) as server:
        assert oracle.check(ask(server, PROMPTS[0], 2, lora_id="a")) < TOLERANCE


def test_every_key_of_peft_is_accounted_for_and_others_are_logged(caplog):
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= lora_settings.KNOWN_KEYS
    lora_settings.check_settings({"peft_type": "LORA", "novel": 1, "unset": None})
    assert "not applied: ['novel']" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "proj", "mlp.up_proj"]},
        {"target_modules": r".*\.1\..*_proj"},
        {"exclude_modules": ["up_proj"]},
        {"exclude_modules": ".*attn.*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]},
        {"layers_to_transform": [1], "target_modules": ["model.layers.0.mlp.up_proj", "q_proj"]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_tensors_are_refused_for_the_layers_that_peft_leaves_out(settings):
    settings = {"target_modules": ["q_proj", "up_proj"]} | settings
    config, found = peft.LoraConfig(**settings), set()
    for layer in (
        f"model.layers.{i}.{n}" for i in "01" for n in ("self_attn.q_proj", "mlp.up_proj")
    ):
        found.add(is_targeted := bool(check_target_module_exists(config, layer)))
        if is_targeted:
            lora_settings.check_targeted(settings, layer)
        else:
            with pytest.raises(InputError, match=f"leaves out {layer}"):
                lora_settings.check_targeted(settings, layer)
    assert True in found
