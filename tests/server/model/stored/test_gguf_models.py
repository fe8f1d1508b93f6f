"""A GGUF file gives the answers of transformers, and of the checkpoint that it was made from."""

import functools
import itertools
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sglang_ref_server.checkpoint.source import Source
from sglang_ref_server.model.stored import index_tensors
from sglang_scheduler import SchedulerClient
from sglang_scheduler.text import Tokenizer
from tests.support import zoo
from tests.support.answers import ask_together
from tests.support.checkpoints import hub_folder
from tests.support.gguf_files import to_gguf
from tests.support.hub import SMOLLM, TEXTS
from tests.support.servers import serve
from tests.support.zoo_checks import Prompt, Reference, text_prompts

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# Each family has its settings, and whether it runs on our own forward pass.
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}, True),
    "qwen2": ({"rope_parameters": YARN | {"rope_theta": 1e6}}, True),
    "qwen3": ({"head_dim": 32, "tie_word_embeddings": True}, True),
    "mixtral": ({"num_local_experts": 4}, False),
    "qwen3_moe": ({"norm_topk_prob": True}, True),
    "gemma3_text": (
        {"num_hidden_layers": 7, "sliding_window": 8, "query_pre_attn_scalar": 16}
        | {"rope_parameters": GEMMA_ROPE},
        True,
    ),
}
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def check(server, model, prompts):
    reference = Reference(None, model)
    answers = ask_together(server, [prompt.request() for prompt in prompts])
    for prompt, answer in zip(prompts, answers, strict=True):
        reference.check(prompt, answer)


def read_by_transformers(path):
    options = {"gguf_file": path.name, "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(path.parent, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_float32_file_answers_as_its_checkpoint_does(kind, tmp_path):
    settings, is_ours = FAMILIES[kind]
    model, extra = zoo.build(kind, **zoo.HEADS | settings), {}
    if kind == "llama":
        plain = 5e5 ** -(torch.arange(8) / 8)
        extra["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    path = to_gguf(zoo.write(model, tmp_path / "source"), tmp_path / "model.gguf", "F32", extra)
    with serve(path) as server:
        check(server, model, text_prompts(150, 2))
        assert (server.deployment.backend["ops"] != "transformers") == is_ours


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return zoo.write(zoo.build("llama", **zoo.HEADS), tmp_path_factory.mktemp("llama"))


@pytest.mark.thorough
@pytest.mark.parametrize("ggml_type", ["BF16", "Q8_0", "Q4_1", "MXFP4"])
def test_the_weights_are_those_that_transformers_reads(llama, ggml_type, tmp_path):
    path = to_gguf(llama, tmp_path / "model.gguf", ggml_type)
    tensors = index_tensors(opened(path))
    expected = dict(read_by_transformers(path).named_parameters())
    assert tensors.keys() == expected.keys()
    for name, stored in tensors.items():
        assert torch.equal(stored.read().float(), expected[name]), name
        kind = gguf.GGMLQuantizationType[stored.ggml_type]
        unpacked = gguf.dequantize(stored.read_blocks().numpy(), kind)
        assert torch.equal(torch.from_numpy(unpacked), expected[name]), name


@pytest.mark.thorough
def test_a_mix_of_all_k_iq_and_tq_types_is_read_as_transformers_reads_it(tmp_path, monkeypatch):
    """The library cannot quantise to most of these, so the blocks are random bytes."""
    kinds = [each for each in gguf.GGMLQuantizationType if each.name.startswith(("IQ", "TQ"))]
    kinds += [gguf.GGMLQuantizationType[f"Q{bits}_K"] for bits in range(2, 7)]
    turns, rng, add = itertools.cycle(kinds), np.random.default_rng(0), gguf.GGUFWriter.add_tensor

    def add_blocks(writer, name, values, raw_dtype):
        if values.ndim == 2:
            shape = gguf.quant_shape_to_byte_shape(values.shape, raw_dtype := next(turns))
            values = rng.integers(0, 0x70, shape, np.uint8)  # Larger bytes could spell a NaN.
        add(writer, name, values, raw_dtype=raw_dtype)

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", add_blocks)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 3}
    source = zoo.write(zoo.build("llama", **zoo.HEADS | sizes), tmp_path / "source")
    path = to_gguf(source, tmp_path / "model.gguf", "F32")
    tensors = index_tensors(opened(path))
    assert {each.ggml_type for each in tensors.values()} == {"F32", *(each.name for each in kinds)}
    for name, expected in read_by_transformers(path).named_parameters():
        assert torch.equal(tensors[name].read(), expected), name


def opened(path):
    source = Source("--model-path", str(path))
    source.fetch_config()
    return source.folder


@pytest.mark.thorough
def test_a_split_llama_loads_without_transformers(llama, tmp_path):
    to_gguf(llama, tmp_path / "model.gguf", tensors_per_file=15)
    assert len(list(tmp_path.iterdir())) == 3
    code = """if True:
        import sys
        from sglang_ref_server.assemble import Assembler
        from sglang_ref_server.config import ServerConfig
        config = ServerConfig(model_path=sys.argv[1], device="cpu")
        print(Assembler(config).build(config)[1].capabilities.weights.checksum())
        assert "transformers" not in sys.modules
    """
    checksum = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    with serve(to_gguf(llama, tmp_path / "whole" / "model.gguf")) as server:
        assert checksum.strip() == server.deployment.capabilities.weights.checksum()


@pytest.mark.parametrize(
    "ggml_type",
    [pytest.param("F16", marks=pytest.mark.slow), pytest.param("Q8_0", marks=pytest.mark.interop)],
)
def test_smollm2_equals_transformers_on_the_same_file(ggml_type, tmp_path, monkeypatch):
    # transformers would parse the vocabulary several times, which takes seconds each time.
    monkeypatch.setattr(gguf, "GGUFReader", functools.cache(gguf.GGUFReader))
    original = hub_folder(SMOLLM)
    path = to_gguf(original, tmp_path / "smollm2.gguf", ggml_type)
    theirs = AutoTokenizer.from_pretrained(tmp_path, gguf_file=path.name)
    text = theirs.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    with serve(path, max_total_tokens=512) as server, SchedulerClient(server.address) as client:
        assert server.deployment.backend["ops"] != "transformers"
        check(server, read_by_transformers(path), [Prompt(theirs.encode(text))])
        (reply,) = client.chat(CHAT, temperature=0, max_new_tokens=8).completions
        assert reply.text.startswith("The capital of France is Paris.")
        named = server.deployment.tokenizer_path
        for ours in (client.tokenizer(), Tokenizer.load(named)):
            assert ours.render_chat(CHAT) == text
            for each in (text, *TEXTS, "In 2026, x = 3.14159\n\n\tdone 👍🏽"):
                assert ours.encode(each) == theirs.encode(each)
                assert ours.decode(ours.encode(each), skip_special_tokens=False) == each
        assert AutoTokenizer.from_pretrained(named).encode(text) == theirs.encode(text)
        # transformers does not know this file's rule for digits, so here the original counts.
        assert ours.encode("a  12") == Tokenizer.load(original).encode("a  12")
