"""The cache's sizes from config.json, against the tensors that transformers itself keeps."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig

from sglang_ref_server.model.hf.cache_layout import CacheLayout
from sglang_ref_server.model.hf.decoder import Decoder
from sglang_ref_server.sim.impersonation.cache_sizes import cache_sizes
from sglang_ref_server.sim.impersonation.settings import Settings
from tests.support import zoo

SMALL = {"vocab_size": 320, "pad_token_id": 0}
OTHERS = {
    "gpt2": SMALL | {"n_embd": 64, "n_layer": 3, "n_head": 4},
    "falcon": SMALL | {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4},
    "mamba": SMALL | {"hidden_size": 64, "num_hidden_layers": 3},
    "jamba": zoo.BASE | {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 1},
    "bamba": zoo.BASE | {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_state": 16},
    "falcon_h1": zoo.BASE | {"mamba_d_ssm": 64, "mamba_n_heads": 8, "mamba_d_state": 16},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*zoo.FAMILIES, *OTHERS])
def test_the_sizes_are_those_of_transformers_cache(kind):
    settings = OTHERS.get(kind, {})
    config = AutoConfig.for_model(kind, **copy.deepcopy(zoo.FAMILIES.get(kind, {}) | settings))
    ours = cache_sizes(Settings(json.loads(config.to_json_string())).text, torch.float32.itemsize)
    layout = CacheLayout(Decoder(zoo.build(kind, **settings)))
    # transformers' window has the newest input too, which an engine does not keep.
    newest = sum(
        tensor[..., 0].nbytes
        for part, tensor in layout.per_sample.items()
        if part.attribute == "conv_states"
    )
    # It also keeps an indexer's key in float32, where an engine has one byte for each value.
    wider = 3 * zoo.FAMILIES.get(kind, {}).get("index_head_dim", 0)
    wider = wider and wider * config.num_hidden_layers
    assert ours == (layout.token_bytes - wider, layout.state_bytes - newest)


LLAMA_405B = {"num_hidden_layers": 126, "hidden_size": 16384, "num_attention_heads": 128}
DEEPSEEK_V3 = {"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
GEMMA3_4B = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
NEMOTRON = {"hybrid_override_pattern": "M-M*E", "hidden_size": 64, "num_attention_heads": 4}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "conv_kernel": 4}
BLOCKS = [{"attention": {"n_heads_in_group": group}} for group in (None, 8)]
LLAMA_NEMOTRON = {"num_hidden_layers": 2, "hidden_size": 8192, "num_attention_heads": 64}


@pytest.mark.parametrize(
    ("values", "token_bytes"),
    [
        (LLAMA_405B | {"num_key_value_heads": 8}, 516_096),
        (DEEPSEEK_V3, 70_272),
        (DEEPSEEK_V3 | {"index_head_dim": 128}, 70_272 + 61 * 132),
        (LLAMA_NEMOTRON | {"block_configs": BLOCKS}, 2 * 8 * 128 * 2 * 2),
        ({"text_config": GEMMA3_4B}, 34 * 4 * 256 * 2 * 2),
        (NEMOTRON, 64 * 2 * 2),
    ],
)
def test_published_files_have_older_keys_and_leave_out_defaults(values, token_bytes):
    assert cache_sizes(Settings(values).text, 2).token_bytes == token_bytes


def test_an_estimate_is_called_one(caplog):
    cache_sizes(Settings(DEEPSEEK_V3 | {"model_type": "deepseek_v4"}), 2)
    assert "the cache of 'deepseek_v4' is only estimated" in caplog.text
