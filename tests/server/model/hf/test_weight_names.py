"""An update may name weights as transformers writes them to disk, or as it holds them in memory."""

import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_ref_server.backend import InputError
from sglang_ref_server.model.hf.weight_store import ModuleWeightStore, detach_from_checkpoint
from sglang_ref_server.model.transfer import as_raw, as_tensor
from sglang_ref_server.model.updates.hot_swap import HotSwapper
from sglang_ref_server.worker.control.uploads import fitting
from tests.support import zoo
from tests.support.servers import serve

pytestmark = pytest.mark.thorough

EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
FUSED = "model.layers.1.mlp.experts.gate_up_proj"
GPT2 = zoo.IDS | {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
OTHERS = {
    "gpt2": GPT2,
    "mixtral": zoo.HEADS | {"num_local_experts": 12},
    "qwen3_vl_moe": zoo.FAMILIES["qwen3_vl"]
    | {
        "text_config": zoo.FAMILIES["qwen3_vl"]["text_config"]
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    },
}


def opened(kind, folder):
    """A checkpoint as transformers loads it, with the server's code for updates around it."""
    model = kind.from_pretrained(folder).requires_grad_(False)
    detach_from_checkpoint(model)
    weights = HotSwapper(ModuleWeightStore(model, folder, None, None), torch.device("cpu"), None)

    def update(tensors):
        for name, tensor in tensors.items():
            fitting(weights)(name, tuple(tensor.shape), tensor.nbytes)
        staged = weights.stage({name: as_raw(each.clone()) for name, each in tensors.items()})
        swap = weights.prepare_swap(staged, with_checksum=True)
        swap.commit()
        assert swap.checksum == weights.checksum()

    def read(name):
        return as_tensor(weights.read(name))

    files = load_file(folder / "model.safetensors")
    return SimpleNamespace(model=model, weights=weights, update=update, read=read, files=files)


def pair(kind, tmp_path, rewrite=None):
    for seed in (0, 1):
        model = zoo.build(kind, seed, **OTHERS.get(kind, {}))
        model.save_pretrained(folder := tmp_path / str(seed))
        if rewrite:
            save_file(rewrite(load_file(file := folder / "model.safetensors")), file)
        yield opened(type(model), folder)


def assert_becomes(own, other):
    """Send the other's file in buckets that split its layers, and compare with its fresh load."""
    names = random.Random(0).sample(sorted(other.files), len(other.files))
    for bucket in (names[start::3] for start in range(3)):
        assert own.weights.checksum() != other.weights.checksum()
        own.update({name: other.files[name] for name in bucket})
    torch.testing.assert_close(own.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    assert own.weights.checksum() == other.weights.checksum()


@pytest.mark.parametrize("kind", [*zoo.FAMILIES, *OTHERS])
def test_a_checkpoints_own_tensors_load_and_read_back(kind, tmp_path):
    own, other = pair(kind, tmp_path)
    first = {name: tensor.clone() for name, tensor in own.model.state_dict().items()}
    assert_becomes(own, other)
    assert all(torch.equal(own.read(name), tensor) for name, tensor in other.files.items())
    own.update(own.files | first)  # Both names at once.
    torch.testing.assert_close(own.model.state_dict(), first, rtol=0, atol=0)


def test_gpt2s_file_lacks_the_prefix_and_has_masks(tmp_path):
    def as_published(files):
        bare = {name.removeprefix("transformer."): tensor for name, tensor in files.items()}
        return bare | {"h.0.attn.bias": torch.ones(1, 1, 64, 64).tril()}

    own, other = pair("gpt2", tmp_path, as_published)
    assert_becomes(own, other)
    with pytest.raises(InputError, match=r"does not keep h\.0\.attn\.bias"):
        own.read("h.0.attn.bias")


def test_experts_that_are_transposed_on_disk_are_told_by_their_shape(tmp_path):
    def as_published(files):
        return {n: t.mT.contiguous() if ".experts." in n else t for n, t in files.items()}

    own, other = pair("qwen3_vl_moe", tmp_path, as_published)
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    assert other.files[name].shape != other.weights.shapes[name]
    assert_becomes(own, other)


def test_a_tensor_that_is_split_in_memory(tmp_path):
    """Nomic's checkpoints have one matrix for queries, keys and values."""
    from transformers import AutoConfig, AutoModel

    for seed in (0, 1):
        model = AutoModel.from_config(AutoConfig.for_model("nomic_bert", **zoo.BASE))
        zoo.randomise(model, seed).save_pretrained(tmp_path / str(seed))
    own, other = (opened(type(model), tmp_path / str(seed)) for seed in (0, 1))
    fused = min(name for name in other.files if "Wqkv" in name)
    query = min(name for name in own.weights.shapes if "q_proj" in name)
    with pytest.raises(InputError, match="share values, but differ"):
        own.update({fused: other.files[fused], query: own.read(query)})
    assert_becomes(own, other)
    assert torch.equal(own.read(fused), other.files[fused])


def test_one_expert_changes_alone_and_keeps_its_type(tmp_path):
    own, other = pair("qwen3_moe", tmp_path)
    expert = other.files[EXPERT].bfloat16()
    own.update({EXPERT: expert})
    for _ in range(2):
        for name, tensor in (own.files | {EXPERT: expert}).items():
            torch.testing.assert_close(own.read(name), tensor, rtol=0, atol=0)
        own.weights.release_weights()
        own.weights.restore_weights()
    assert own.read(FUSED).dtype == torch.float32
    for name, tensor in other.files.items():
        if ".1.mlp.experts." in name:
            own.update({name: tensor.bfloat16()})
    torch.testing.assert_close(own.read(FUSED), other.read(FUSED).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("second", [FUSED, EXPERT.removeprefix("model.")])
def test_two_names_that_disagree_are_refused_and_change_nothing(second, tmp_path):
    own, other = pair("qwen3_moe", tmp_path)
    before = own.weights.checksum()
    with pytest.raises(InputError, match="but differ") as refusal:
        own.update(other.files | {second: own.read(second)})
    assert second in str(refusal.value) and "layers.1.mlp.experts." in str(refusal.value)
    with pytest.raises(InputError, match="has no weight"):
        own.update({EXPERT.replace(".2.", ".4."): own.files[EXPERT]})
    assert own.weights.checksum() == before


def test_a_folder_with_wider_experts_is_refused_by_the_tensors_name(tmp_path):
    folder = zoo.write(zoo.build("glm4_moe", moe_intermediate_size=40), tmp_path)
    refusal = pytest.raises(InputError, match=r"mlp\.experts\..* has shape \(.*40.*the model's")
    with serve(zoo.folder("glm4_moe"), threads=1) as server, refusal:
        server.deployment.capabilities.weights.stage_folder(folder)
