"""A checkpoint that cannot be served is refused at the start, in one line that says why."""

import codecs
import json
import math
import shutil

import grpc
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_ref_server.assemble import Assembler
from sglang_ref_server.config import ServerConfig, StartupError
from tests.support.answers import ask
from tests.support.checkpoints import ABSENT, edit_json

INDEX = "model.safetensors.index.json"
JSON_FILES = ["config.json", "generation_config.json", INDEX]
SHARDED = "llama-sharded-f16"
UP = "model.layers.1.mlp.up_proj.weight"


def load(model_path, **flags):
    config = ServerConfig(model_path=str(model_path), **{"device": "cpu", **flags})
    return Assembler(config).build(config)[1]


def refusal(model_path, **flags):
    with pytest.raises(StartupError) as failure:
        load(model_path, **flags)
    (line,) = str(failure.value).splitlines()
    return line


def edit_tensors(path, edits):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | edits
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not ABSENT}, path)


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ({"model_type": "t5", "architectures": ["T5Model"]}, "architectures ['T5Model']"),
        ({"architectures": ["LlamaForTokenClassification"]}, "unsupported architecture"),
        ({"architectures": "two\nlines"}, "unsupported architecture"),
        ({"model_type": ABSENT}, "model_type None"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with AWQ"),
        ({"hidden_size": ABSENT}, "hidden_size must be an integer"),
        ({"hidden_size": "48"}, "got '48'"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers must be an integer from 1 to"),
        ({"head_dim": 10**9}, "head_dim must be an integer from 1 to"),
        ({"max_position_embeddings": 300.5}, "must be an integer"),
        ({"head_dim": 13}, "head_dim must be even"),
        ({"num_key_value_heads": 3}, "must divide the 4 attention heads"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps must be a positive"),
        ({"rms_norm_eps": 10**400}, "rms_norm_eps must be a positive"),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
        ({"rope_scaling": {"type": "other"}}, "rope_scaling.type must be default, linear"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor must be"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1}}, "rope_theta must exceed 1"),
        ({"eos_token_id": True}, "config.json: eos_token_id must be an integer"),
        ({"intermediate_size": 80}, "has shape (48, 72), but config.json implies (48, 80)"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm.weight and 8 more"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_config_is_refused(own_checkpoint, edits, reason):
    folder = own_checkpoint()
    edit_json(folder / "config.json", edits)
    assert reason in refusal(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [("temperature", "0.7"), ("top_p", math.nan), ("top_k", True), ("eos_token_id", ["2"])],
)
def test_a_bad_generation_config_is_refused(own_checkpoint, key, value):
    folder = own_checkpoint()
    edit_json(folder / "generation_config.json", {key: value})
    assert f"generation_config.json: {key} must be" in refusal(folder)


@pytest.mark.parametrize("content", [b"", b'{"a": 1,}', b"[]", b'{"a": "\xff"}'])
@pytest.mark.parametrize("name", JSON_FILES)
def test_bad_json_is_refused_by_file_name(own_checkpoint, name, content):
    folder = own_checkpoint(SHARDED)
    (folder / name).write_bytes(content)
    line = refusal(folder)
    assert name in line
    assert "JSON" in line


@pytest.mark.parametrize(
    ("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")]
)
def test_json_as_windows_saves_it_is_read(own_checkpoint, mark, encoding):
    folder = own_checkpoint(SHARDED)
    edit_json(folder / "generation_config.json", {"eos_token_id": [5, -1], "top_k": 20})
    for path in (folder / name for name in JSON_FILES):
        text = json.dumps(json.loads(path.read_bytes()), indent=2).replace("\n", "\r\n")
        path.write_bytes(mark + text.encode(encoding))
    metadata = load(folder).metadata
    assert (metadata.eos_token_ids, metadata.default_sampling) == ((258, 5), {"top_k": 20})


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (None, "has no"),
        (lambda content: content[:-1], "cut short"),
        (lambda content: content[:20], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_missing_or_damaged_shard_is_named(own_checkpoint, damage, reason):
    folder = own_checkpoint(SHARDED)
    shard = sorted(folder.glob("*.safetensors"))[1]
    content = shard.read_bytes()
    shard.unlink()
    if damage:
        shard.write_bytes(damage(content))
    line = refusal(folder)
    assert shard.name in line
    assert reason in line


@pytest.mark.parametrize(
    "weight_map", [ABSENT, {}, [], *({UP: name} for name in (1, "", "../a", "/a", "a\0", "a\nb"))]
)
def test_a_bad_shard_index_is_refused(own_checkpoint, weight_map):
    folder = own_checkpoint(SHARDED)
    edit_json(folder / INDEX, {"weight_map": weight_map})
    assert f"{INDEX}: weight_map must map" in refusal(folder)


def test_a_tensor_in_two_shards_is_refused(own_checkpoint):
    folder = own_checkpoint(SHARDED)
    for shard in folder.glob("*.safetensors"):
        edit_tensors(shard, {UP: torch.zeros(72, 48)})
    assert f"{UP} is in both" in refusal(folder)


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (ABSENT, f"lacks {UP}"),
        (torch.zeros(48, 72), f"{UP} has shape (48, 72)"),
        (torch.zeros(72, 48, dtype=torch.float8_e4m3fn), "quantised"),
        (torch.zeros(72 * 24, 1, dtype=torch.uint8), "quantised"),
    ],
    ids=["absent", "transposed", "float8", "packed"],
)
def test_a_bad_tensor_is_refused(own_checkpoint, tensor, reason):
    folder = own_checkpoint()
    edit_tensors(folder / "model.safetensors", {UP: tensor})
    assert reason in refusal(folder)


def test_a_whole_number_may_have_a_point(own_checkpoint):
    folder = own_checkpoint()
    edit_json(folder / "config.json", {"max_position_embeddings": 300.0})
    assert repr(load(folder).context_length) == "300"


def test_pickled_weights_are_refused(own_checkpoint):
    folder = own_checkpoint()
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "has no model.safetensors; only safetensors" in refusal(folder)


def test_tensors_that_the_config_leaves_unused_are_reported(own_checkpoint, caplog):
    folder = own_checkpoint("llama-biases")
    edit_tensors(folder / "model.safetensors", {"model.rotary_emb.inv_freq": torch.ones(6)})
    load(folder)
    assert "does not use" not in caplog.text
    edit_json(folder / "config.json", {"mlp_bias": ABSENT})
    load(folder)
    assert "does not use model.layers.0.mlp.down_proj.bias and 5 more" in caplog.text


@pytest.mark.parametrize(
    "name",
    ["./absent", "~no-such-user/model", "/" + "x" * 300, __file__],
    ids=["absent", "home", "long", "file"],
)
@pytest.mark.parametrize("flag", ["model_path", "tokenizer_path"])
def test_a_path_that_is_no_folder_is_refused(checkpoint, flag, name):
    paths = {"model_path": checkpoint("llama"), flag: name}
    assert refusal(**paths) == f"--{flag.replace('_', '-')} {name!r} is not a folder"


def test_a_failed_download_is_one_line(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("404 Client Error.\n\nRepository Not Found")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert refusal("nobody/nothing").endswith("Hugging Face Hub failed: 404 Client Error.")


def test_a_tokenizer_can_come_from_elsewhere(own_checkpoint, tmp_path):
    folder = own_checkpoint()
    shutil.move(folder / "tokenizer.json", tmp_path)
    assert "has no tokenizer.json" in refusal(folder)
    deployment = load(folder, tokenizer_path=str(tmp_path / "tokenizer.json"))
    assert deployment.tokenizer_folder == tmp_path.resolve()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_nan_fails_only_the_request_that_meets_it(serve, own_checkpoint, temperature):
    folder = own_checkpoint()
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
    table[9] = math.nan
    edit_tensors(folder / "model.safetensors", {"model.embed_tokens.weight": table})
    # One page, so the second request gets the one that the first left full of NaN.
    with serve(folder, max_total_tokens=16) as server:
        with pytest.raises(grpc.RpcError) as failure:
            ask(server, [9] * 12, 1, temperature=temperature, top_p=0.9, return_logprob=False)
        assert failure.value.code() == grpc.StatusCode.INTERNAL
        assert "not finite" in failure.value.details()
        assert math.isfinite(ask(server, [1, 2], 1).logprobs[0])
