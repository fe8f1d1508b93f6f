import codecs
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DogeConfig

from sglang_ref_server.config import StartupError
from sglang_ref_server.model.hf import loading
from tests.support import foreign, parity, scenarios
from tests.support.answers import ask, ask_together, request
from tests.support.checkpoints import edit_json, random_prompts
from tests.support.oracle import Oracle
from tests.support.servers import serve

pytestmark = pytest.mark.interop


def refusal(folder, **flags):
    with pytest.raises(StartupError) as failure, serve(folder, **flags):
        pass
    return str(failure.value)


@pytest.mark.parametrize("kind", foreign.CAUSAL)
def test_it_answers_as_in_transformers(other, kind, record_property):
    record_property("error", parity.check_float32(serve, other(kind)))


@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
def test_that_holds_however_the_engine_runs(other, scenario):
    parity.check_float32(serve, other("gemma2"), scenario)


def test_samples_share_a_prompt_and_drafts_are_verified(other):
    with serve(other("gpt2"), page_size=4, speculative_algorithm="NGRAM") as server:
        assert server.deployment.backend["ops"] == "transformers"
        answers = ask_together(server, [request(random_prompts(7)[0] * 3, 40, n=2)])
        assert server.worker.engine.load.drafted_tokens
    for answer in answers:
        Oracle(other("gpt2")).check(answer, parity.TIE)


def test_distilgpt2(record_property):
    name = "distilbert/distilgpt2"
    answers = scenarios.in_a_batch(partial(serve, name), [[15496, 995], [445, 4077, 4171]], 12)
    oracle = Oracle(name)
    record_property("error", max(map(oracle.check, answers)))


def test_longrope_is_served_as_far_as_its_rotation_is_fixed(other):
    with serve(other("phi3")) as server:
        assert server.deployment.context_length == 256


def test_doge_is_served_as_far_as_it_keeps_every_token():
    config = DogeConfig(max_position_embeddings=4096, keep_window_size=1024)
    assert loading.max_positions(config) == 1024


@pytest.fixture
def gpt2(other, tmp_path):
    return shutil.copytree(other("gpt2"), tmp_path / "gpt2")


def test_a_checkpoints_own_code_is_never_run(gpt2):
    (gpt2 / "own.py").write_text(f"open({str(gpt2 / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(gpt2 / "config.json", {"auto_map": auto_map, "attn_implementation": "some/kernel"})
    with serve(gpt2) as server:
        assert len(ask(server, [1], 2).ids) == 2
    edit_json(gpt2 / "config.json", {"model_type": "own"})
    assert "own code is never run" in refusal(gpt2)
    assert not (gpt2 / "ran").exists()


def test_pickles_missing_tensors_and_triton_ops_are_refused(gpt2):
    assert "runs on transformers" in refusal(gpt2, ops="triton")
    tensors = {name: t.clone() for name, t in load_file(gpt2 / "model.safetensors").items()}
    torch.save(tensors, gpt2 / "pytorch_model.bin")
    del tensors["transformer.ln_f.bias"]
    save_file(tensors, gpt2 / "model.safetensors")
    assert "lacks transformer.ln_f.bias" in refusal(gpt2)
    (gpt2 / "model.safetensors").unlink()
    assert "never pickles" in refusal(gpt2)


def test_json_as_windows_saves_it_is_read(gpt2):
    for path in gpt2.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    with serve(gpt2) as server:
        assert len(ask(server, [1], 2).ids) == 2
