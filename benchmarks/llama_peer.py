"""A workload on llama.cpp with f16 weights."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf

from benchmarks import llama_build
from benchmarks.workloads import Workload


def write_model(model: Any) -> Path:
    """Write a transformers Llama as GGUF. It has no tokenizer, since prompts are random ids."""
    path, config = llama_build.FOLDER / "model-f16.gguf", model.config
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring dimensions, not the two halves of a head.
            halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        weight = weight.half() if weight.dim() == 2 else weight
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokens_per_s(program: Path, model: Path, workload: Workload, threads: int) -> float:
    """Measure llama.cpp by its own clock, with no server and no sampling."""
    flags = {
        "-m": model,
        "-t": threads,
        "-tb": threads,
        "-c": 4096,
        "-b": 2048,
        "-ub": 512,
        "-fa": "on",
        "-npl": workload.requests,
        "-npp": workload.prompt_tokens,
        # llama.cpp counts steps after the prefill, which itself gives the first token.
        "-ntg": max(workload.new_tokens - 1, 1),
        "--output-format": "jsonl",
    }
    command = [program, *(str(word) for pair in flags.items() for word in pair)]
    # llama.cpp can share only whole prompts, which favours it.
    command += ["-pps", "-kvu"] if workload.shared_tokens else []
    done = subprocess.run(command, capture_output=True, text=True)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not rows:
        raise SystemExit(f"{program.name} failed:\n{done.stderr[-2000:]}")
    (row,) = rows
    output = workload.requests * workload.new_tokens / row["t"]
    return float(
        {"decode": row["speed_tg"], "prefill": row["speed_pp"]}.get(workload.counts, output)
    )
