"""Random checkpoints of every supported kind against transformers."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from sglang_ref_server.model import device as devices
from sglang_ref_server.model.ops.torch_ops import TorchOps
from tests.support import parity, scenarios, servers
from tests.support.answers import ask, ask_together, request
from tests.support.checkpoints import RECIPES, edit_json, random_prompts
from tests.support.oracle import TOLERANCE, Oracle, largest_error

pytestmark = pytest.mark.interop

(PROMPT,) = random_prompts(70)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.shows("GenerateRequest.tokenized", "input_ids", "top_logprobs_num")
def test_a_checkpoint_answers_as_in_transformers(serve, checkpoint, name, record_property):
    record_property("error", parity.check_float32(serve, checkpoint(name)))


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
@pytest.mark.parametrize("name", ["mistral-window", "qwen3-biases-window"])
def test_a_window_holds_however_the_engine_runs(serve, checkpoint, name, scenario):
    parity.check_float32(serve, checkpoint(name), scenario)


@pytest.mark.parametrize("page_size", [1, 3, 13, 256])
def test_samples_that_share_a_prompt_match_at_any_page_size(serve, checkpoint, page_size):
    folder = checkpoint("qwen2-window-old")
    with serve(folder, page_size=page_size) as server:
        answers = ask_together(server, [request(PROMPT, 20, n=3, temperature=1.0)])
    oracle = Oracle(folder)
    assert len({tuple(answer.ids) for answer in answers}) == 3
    for answer in answers:
        assert largest_error(answer.logprobs, oracle.scores(PROMPT + answer.ids)[-20:]) < TOLERANCE


def test_long_output_is_the_same_alone_in_a_batch_and_rescored(serve, checkpoint, record_property):
    prompts = random_prompts(12, 1, 5, 17, 40, 64, 100, 130)
    record_property("error", parity.check_rescoring(partial(serve, checkpoint("qwen3")), prompts))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dtype_rounds_the_weights_and_keeps_float32_arithmetic(serve, checkpoint, dtype):
    folder = checkpoint("llama-biases")
    with serve(folder, dtype=dtype) as server:
        assert server.deployment.backend["dtype"] == dtype
        answer = ask(server, PROMPT, 16, logprob_start_len=0)
    Oracle(folder, weight_type=getattr(torch, dtype)).check(answer, parity.TIE)
    assert largest_error(answer.prompt_logprobs, Oracle(folder).scores(PROMPT)) > TOLERANCE


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", "float32"), ("llama-sharded-f16", "float16"), ("qwen3", "bfloat16")],
)
def test_dtype_defaults_to_the_files_own(serve, checkpoint, name, dtype):
    with serve(checkpoint(name)) as server:
        assert server.deployment.backend["dtype"] == dtype
        Oracle(checkpoint(name)).check(ask(server, PROMPT, 4), parity.TIE)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["llama-biases", "mistral-window", "qwen2", "qwen3", "gemma3"])
def test_half_precision_arithmetic_errs_no_more_than_twice_transformers(
    checkpoint, name, dtype, monkeypatch, record_property
):
    # What CUDA runs. The server itself never computes in half precision on the CPU.
    monkeypatch.setattr(devices, "choose_ops", lambda _, device, dtype: TorchOps(device, dtype))
    ratio = parity.check_half_precision(servers.serve, checkpoint(name), "cpu", dtype)
    record_property("ratio", ratio)


@pytest.mark.parametrize("stored", ["only the head", "an equal head", "another head"])
def test_a_tied_checkpoint_that_stores_its_head(serve, checkpoint, own_checkpoint, stored):
    folder = own_checkpoint("llama-tied-bf16")
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    table = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = table.flip(0) if stored == "another head" else table.clone()
    if stored == "only the head":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    parity.check_float32(serve, folder)
    with serve(folder) as server, serve(checkpoint("llama-tied-bf16")) as tied:
        extra_bytes = (
            server.deployment.capacity.weight_bytes - tied.deployment.capacity.weight_bytes
        )
    # The torch ops pack a head of their own, tied or not.
    is_shared = server.deployment.backend["ops"] != "torch"
    assert (extra_bytes > 0) == (is_shared and stored == "another head")


def test_yarn_stretches_the_context_past_max_position_embeddings(serve, own_checkpoint):
    folder = own_checkpoint("rope-yarn-old")
    edit_json(folder / "config.json", {"max_position_embeddings": 128})
    with serve(folder) as server:
        assert server.deployment.context_length == 512
        answer = ask(server, random_prompts(500)[0], 20, logprob_start_len=0)
    assert len(answer.ids) == 12
    Oracle(folder).check(answer, parity.TIE)


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.without])
def test_the_comparison_would_notice_a_missing_feature(checkpoint, own_checkpoint, name):
    folder = own_checkpoint(name)
    edit_json(folder / "config.json", RECIPES[name].without)
    right, wrong = Oracle(checkpoint(name)).scores(PROMPT), Oracle(folder).scores(PROMPT)
    assert largest_error(wrong, right) > 100 * TOLERANCE


@pytest.mark.parametrize("name", ["llama-biases", "qwen2", "qwen3-biases-window"])
def test_the_comparison_would_notice_any_missing_bias_or_norm(checkpoint, name):
    right = Oracle(checkpoint(name)).scores(PROMPT)
    model, ids = Oracle(checkpoint(name)).model, torch.tensor([PROMPT])
    vectors = {key: weight for key, weight in model.named_parameters() if weight.dim() == 1}
    assert len(vectors) > 10
    for key, weight in vectors.items():
        neutral = torch.full_like(weight, "norm" in key)
        logits = torch.func.functional_call(model, {key: neutral}, ids, tie_weights=False).logits
        wrong = logits[0].log_softmax(dim=1)[range(len(right)), PROMPT[1:]]
        assert largest_error(wrong, right) > 20 * TOLERANCE, key
