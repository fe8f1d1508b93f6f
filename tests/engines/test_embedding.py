"""An embedding model gives transformers' vectors."""

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from sglang_scheduler import SchedulerClient, ServerError
from tests.support.hub import MINILM, TEXTS

# 0.5.9 warms up without segment ids, which kills it on a BERT model.
SGLANG = "--is-embedding", "--context-length=256", "--disable-radix-cache", "--skip-server-warmup"
VLLM = ("--max-model-len=256",)


@pytest.mark.services("sglang-0.5.9", "sglang-0.5.23", "vllm-0.35.0")
def test_minilm_embeds_as_in_transformers(service, start_engine):
    """The model asks for the mean over its tokens, but SGLang takes the first token of any BERT."""
    is_vllm = service.name.startswith("vllm")
    engine = start_engine(service, *(VLLM if is_vllm else SGLANG), model=MINILM)
    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    with SchedulerClient(engine.address, tokenizer=MINILM) as client:
        vectors = client.embed(TEXTS)
    for text, vector in zip(TEXTS, vectors, strict=True):
        (states,) = model(**tokenizer(text, return_tensors="pt")).last_hidden_state
        pooled = torch.nn.functional.normalize(states.mean(0) if is_vllm else states[0], dim=0)
        assert vector == pytest.approx(pooled.tolist(), abs=1e-4)


@pytest.mark.services("sglang-0.5.3")
def test_the_oldest_release_cannot_embed_with_any_model(engine):
    """It fails while it translates the request, before the model has a say."""
    broken = pytest.raises(ServerError, match="missing 3 required positional arguments")
    with SchedulerClient(engine.address) as client, broken:
        client.embed([1, 2])
