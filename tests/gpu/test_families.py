"""Models beyond the Llama family, whichever forward pass the server picks for them."""

import pytest
import torch
from transformers import AutoModel, BertConfig

from sglang_scheduler import SchedulerClient
from tests.support import foreign, servers, zoo
from tests.support.answers import ask_together
from tests.support.oracle import largest_error
from tests.support.zoo_checks import Reference, check_every_way, text_prompts

pytestmark = pytest.mark.gpu
# There is a dense model, two hybrids, one whose vision tower goes unused, and a mixture of experts.
KINDS = ["phi3", "lfm2", "qwen3_next", "gemma3", "qwen3_moe"]


@pytest.fixture(scope="module", params=KINDS)
def folder(request):
    return zoo.folder(request.param)


@pytest.fixture(autouse=True)
def _no_fallback(caplog):
    yield
    logged = caplog.get_records("call")
    assert not [each for each in logged if "slower" in each.getMessage()]


def test_float32_answers_as_in_transformers(folder, device, record_property):
    flags = {"device": device, "dtype": "float32", "context_length": 128}
    record_property("error", check_every_way(folder, **flags))


def test_the_default_type_stays_near_float32(folder, device):
    prompts, reference = text_prompts(), Reference(folder)
    with servers.serve(folder, device=device, context_length=128) as server:
        assert server.deployment.backend["dtype"] in ("float16", "bfloat16")
        answers = ask_together(server, [prompt.request() for prompt in prompts])
    errors = []
    for prompt, answer in zip(prompts, answers, strict=True):
        rows = reference.logprobs(prompt, answer.ids)[len(prompt.ids) - 1 : -1]
        errors.append(torch.tensor(answer.logprobs) - rows[range(len(rows)), answer.ids])
    # The median leaves out the few tokens that rounding sends to another expert.
    assert torch.cat(errors).abs().median() < 0.1


def test_an_encoder_embeds_as_in_transformers(serve_on, tmp_path):
    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 4}
    model = AutoModel.from_config(BertConfig(vocab_size=263, num_hidden_layers=2, **sizes)).eval()
    ids = list(range(40, 60))
    with (
        serve_on("transformers")(foreign.save(model, tmp_path), dtype="float32") as server,
        SchedulerClient(server.address) as client,
    ):
        found = client.embed(ids)
    first = model(torch.tensor([ids])).last_hidden_state[0, 0]
    assert largest_error(found, first / first.norm()) < 1e-4
