"""GGUF files of checkpoints that the tests have."""

import json

from safetensors.torch import load_file

from benchmarks.gguf_writer import write_gguf
from sglang_ref_server.checkpoint import tiny
from sglang_ref_server.model.tiny_weights import write_weights


def to_gguf(folder, path, ggml_type="Q8_0", tensors=None, **options):
    """`tensors` adds to the folder's, and takes away those that it sets to None."""
    config = json.loads((folder / "config.json").read_bytes())
    weights = load_file(folder / "model.safetensors") | (tensors or {})
    weights = {name: weight for name, weight in weights.items() if weight is not None}
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_gguf(path, config, weights, ggml_type, folder, **options)


def tiny_gguf(path, *arguments, **options):
    return to_gguf(tiny.ensure_folder(write_weights), path, *arguments, **options)
