"""Folders of models without weights, and servers that impersonate them."""

import contextlib
import json

from sglang_ref_server.checkpoint.tiny import tokenizer
from sglang_scheduler import AdminClient, SchedulerClient
from tests.support.servers import serve

VOCAB = 152_064
LARGE = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "awq"},  # No real start would take this.
    "vocab_size": VOCAB,
    "hidden_size": 8192,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
TOKEN_BYTES = 80 * 8 * 128 * 2 * 2
WORDS = [f"Ġ{first}{second}" for first in "bcdfghklmnprst" for second in "aeiou"]


def write(folder, settings=LARGE, **changes):
    files = {name: json.loads(text) for name, text in tokenizer.files().items()}
    files["tokenizer.json"]["model"]["vocab"] |= {word: id_ for id_, word in enumerate(WORDS, 259)}
    files["config.json"] = settings | changes
    files["generation_config.json"] = {"eos_token_id": [258, 256], "temperature": 0.7}
    folder.mkdir(exist_ok=True)
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder


@contextlib.contextmanager
def impersonate(folder, **flags):
    with (
        serve("sim", sim_model=str(folder), enable_admin=True, **flags) as server,
        SchedulerClient(server.address) as server.client,
        AdminClient(server.address) as server.admin,
    ):
        yield server


def ask(server, prompt=tuple(range(40, 80)), **options):
    """Return a greedy answer's tokens, and how many of the prompt's came from the cache."""
    fields = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True} | options
    result = server.client.generate(list(prompt), **fields)
    return result.completions[0].token_ids, result.usage.cached_tokens
