"""What Gemma 3 and Qwen3-MoE can do on transformers, they can do on our own forward pass."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.backend import InputError
from sglang_ref_server.config import ServerConfig, StartupError
from sglang_ref_server.model.hf.decoder import Decoder
from sglang_ref_server.model.hf.lora_hooks import LoraHooks
from sglang_ref_server.model.hf.weight_store import ModuleWeightStore
from sglang_ref_server.model.llama.families import parse_architecture
from sglang_ref_server.model.llama.names import under_our_names
from sglang_ref_server.model.llama.settings import OtherArchitecture
from sglang_ref_server.model.stored import Stored
from sglang_ref_server.model.transfer import as_raw, as_tensor
from sglang_ref_server.model.updates.hot_swap import HotSwapper
from sglang_scheduler import SchedulerClient
from tests.support import parity
from tests.support.answers import ask
from tests.support.checkpoints import random_prompts
from tests.support.foreign import write_adapter
from tests.support.oracle import Oracle, largest_error

thorough = pytest.mark.thorough
both = pytest.mark.parametrize("name", ["gemma3", "qwen3-moe-some-dense"])

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
FUSED = "model.layers.1.mlp.experts.gate_up_proj"
(PROMPT,) = random_prompts(30)


def opened(folder, ops="auto"):
    config = ServerConfig(model_path=str(folder), device="cpu", threads=1, ops=ops)
    loaded = Assembler(config).build(config)[1]
    assert loaded.backend["ops"] != "transformers"
    weights = loaded.capabilities.weights

    def update(tensors):
        staged = weights.stage({name: as_raw(each.clone()) for name, each in tensors.items()})
        swap = weights.prepare_swap(staged, with_checksum=True)
        swap.commit()
        assert swap.checksum == weights.checksum()

    return SimpleNamespace(
        weights=weights, update=update, read=lambda name: as_tensor(weights.read(name))
    )


def in_transformers(folder):
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    store = ModuleWeightStore(model, folder, None, None)
    return model, HotSwapper(store, torch.device("cpu"), None)


@thorough
@both
def test_names_checksum_and_adapters_are_those_of_the_transformers_path(checkpoint, name):
    own, (model, theirs) = opened(checkpoint(name)), in_transformers(checkpoint(name))
    assert own.weights.shapes == theirs.shapes
    assert own.weights.disk_shapes.items() <= theirs.disk_shapes.items()
    # The transformers path also lists the head with a prefix that it never has.
    assert theirs.disk_shapes.keys() - own.weights.disk_shapes.keys() <= {"model.lm_head.weight"}
    assert own.weights.checksum() == theirs.checksum()
    for key in own.weights.shapes | own.weights.disk_shapes:
        assert torch.equal(own.read(key), as_tensor(theirs.read(key))), key
    targets = parse_architecture(model.config.to_dict()).lora_targets()
    assert targets == LoraHooks(model, Decoder(model).layers).targets


@thorough
@both
def test_an_update_under_the_names_in_memory_answers_as_transformers(serve, checkpoint, name):
    oracle = Oracle(checkpoint(name))
    with serve(checkpoint(name)) as server:
        before, weights = ask(server, PROMPT, 4), server.deployment.capabilities.weights
        for weight in oracle.model.parameters():
            weight.data = weight.data.flip(-1)
        tensors = {key: as_raw(each.clone()) for key, each in oracle.model.state_dict().items()}
        weights.prepare_swap(weights.stage(tensors), with_checksum=False).commit()
        after = ask(server, PROMPT[::-1], 4)
    assert after.logprobs != before.logprobs
    oracle.check(after, parity.TIE)


@thorough
@both
def test_an_adapter_answers_as_in_peft(serve, checkpoint, tmp_path, name):
    from peft import PeftModel

    # PEFT would also adapt the experts for any name of an MLP's matrices, which is not served.
    targets = "all-linear" if name == "gemma3" else ["q_proj", "v_proj", "o_proj"]
    folder = write_adapter(checkpoint(name), tmp_path, target_modules=targets)
    oracle = Oracle(checkpoint(name))
    oracle.model = PeftModel.from_pretrained(oracle.model, folder)
    with serve(checkpoint(name), lora_paths=(f"a={folder}",)) as server:
        plain, adapted = (ask(server, PROMPT, 6, lora_id=each) for each in ("", "a"))
    assert adapted.logprobs != plain.logprobs
    oracle.check(adapted, parity.TIE)


@thorough
@both
def test_an_embedding_is_the_last_hidden_state(serve, checkpoint, name):
    hidden = Oracle(checkpoint(name)).model.model(torch.tensor([PROMPT])).last_hidden_state
    with (
        serve(checkpoint(name), is_embedding=True) as server,
        SchedulerClient(server.address) as client,
    ):
        found = client.embed([PROMPT])
    assert largest_error(found, torch.nn.functional.normalize(hidden[:, -1])) < 1e-4


@thorough
@pytest.mark.parametrize("ops", ["auto", "torch"])
def test_one_expert_changes_alone_and_keeps_its_type(checkpoint, ops):
    own = opened(checkpoint("qwen3-moe"), ops)
    files = load_file(checkpoint("qwen3-moe") / "model.safetensors")
    files[EXPERT] = -files[EXPERT].bfloat16()
    own.update({EXPERT: files[EXPERT]})
    for _ in range(2):
        for name, tensor in files.items():
            torch.testing.assert_close(own.read(name), tensor, rtol=0, atol=0)
        own.weights.release_weights()
        own.weights.restore_weights()
    fused = own.read(FUSED)
    assert fused.dtype == torch.float32
    assert torch.equal(fused[2].chunk(2)[1], files[EXPERT].float())


@thorough
@pytest.mark.parametrize("second", [FUSED, EXPERT.removeprefix("model.")])
def test_two_names_for_one_expert_must_agree(checkpoint, second):
    own = opened(checkpoint("qwen3-moe"))
    before = own.weights.checksum()
    with pytest.raises(InputError, match="but differ") as refusal:
        own.update({EXPERT: -own.read(EXPERT), second: own.read(second)})
    assert second in str(refusal.value) and EXPERT in str(refusal.value)
    assert own.weights.checksum() == before
    own.update({EXPERT: -own.read(EXPERT), second: -own.read(second)})
    assert own.weights.checksum() != before


@thorough
def test_a_checkpoint_may_have_fused_experts_and_no_prefix(checkpoint, own_checkpoint):
    folder = own_checkpoint("qwen3-moe")
    model, theirs = in_transformers(checkpoint("qwen3-moe"))
    tensors = {key.removeprefix("model."): each for key, each in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    assert opened(folder).weights.checksum() == theirs.checksum()
    name = FUSED.removeprefix("model.")
    save_file(tensors | {name: tensors[name][1:]}, folder / "model.safetensors")
    with pytest.raises(StartupError, match="gate_up_proj has shape"):
        opened(folder)


def test_fused_experts_are_read_once_for_all_their_matrices():
    """Each read of an FP8 checkpoint's tensor dequantises all of it into new memory."""
    sizes = {
        "num_hidden_layers": 2,
        "num_experts": 8,
        "hidden_size": 64,
        "moe_intermediate_size": 3,
    }
    architecture = parse_architecture({"model_type": "qwen3_moe", **sizes})
    whole = torch.randn(8, 6, 64)
    read = mock.Mock(side_effect=whole.clone)
    parts = under_our_names({FUSED: Stored(whole.shape, "F32", read)}, architecture)
    matrices = [part.read() for part in parts.values()]
    assert torch.equal(torch.cat(matrices), whole.flatten(0, 1)) and read.call_count == 1
    assert torch.equal(parts[EXPERT].read(), whole[2, 3:])


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "gelu"),
        ("gemma3_text", "partial_rotary_factor", 0.5),
        ("qwen3_moe", "hidden_act", "gelu"),
    ],
)
def test_a_setting_that_we_lack_is_left_to_transformers(family, key, value):
    assert parse_architecture({"model_type": family}).layers > 20
    with pytest.raises(OtherArchitecture, match=key):
        parse_architecture({"model_type": family, key: value})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_experts", 10**9),
        ("num_experts_per_tok", 129),
        ("decoder_sparse_step", 0),
        ("mlp_only_layers", [[0]]),
        ("norm_topk_prob", "yes"),
    ],
)
def test_a_bad_setting_of_the_experts_is_refused_by_name(key, value):
    with pytest.raises(StartupError, match=f"config.json: {key} must"):
        parse_architecture({"model_type": "qwen3_moe", key: value})
