"""OpenAI's routes on checkpoints, beside transformers and sentence-transformers."""

import base64

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from tests.support import foreign
from tests.support.http import post
from tests.support.hub import MINILM, RERANKER, TEXTS
from tests.support.oracle import TOLERANCE, largest_error
from tests.support.pictures import picture, png
from tests.support.servers import serve

pytestmark = pytest.mark.interop

IMAGE_TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
)


def first_choice(server, **fields):
    body = {"max_tokens": 1, "temperature": 0, "logprobs": True, "return_token_ids": True, **fields}
    reply = post(server, "/v1/chat/completions", body).ok()
    return reply["choices"][0] | {"usage": reply["usage"]}


def assert_is_best(choice, logits):
    best = logits[0, -1].log_softmax(0).max(0)
    assert choice["response_token_ids"] == [best.indices.item()]
    logprob = choice["logprobs"]["content"][0]["logprob"]
    assert logprob == pytest.approx(best.values.item(), abs=TOLERANCE)


def test_a_chat_with_an_image(tmp_path):
    folder = foreign.write_vision("llava", tmp_path)
    (folder / "chat_template.jinja").write_text(IMAGE_TEMPLATE)
    url = "data:image/png;base64," + base64.b64encode(png(picture(0))).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    with serve(folder, http_port=0) as server:
        choice = first_choice(server, messages=[{"role": "user", "content": parts}])
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    inputs = processor(images=picture(0), text="<image>What?", return_tensors="pt")
    assert_is_best(choice, model(**inputs).logits)
    count = (inputs["input_ids"] == model.config.image_token_id).sum()
    assert choice["usage"]["prompt_tokens_details"]["image_tokens"] == count


def test_an_adapter_is_named_in_the_model_or_beside_it(checkpoint, tmp_path):
    folder, messages = checkpoint("llama"), [{"role": "user", "content": "Hi"}]
    adapter = foreign.write_adapter(folder, tmp_path)
    flags = {"lora_paths": (f"a={adapter}",), "served_model_name": "base:7b"}
    with serve(folder, http_port=0, **flags) as server:
        names = [{"model": "base:7b"}, {"model": "base:7b:a"}, {"model": "x:a"}, {"lora_path": "a"}]
        plain, *adapted = [first_choice(server, messages=messages, **each) for each in names]
    words = transformers.AutoTokenizer.from_pretrained(folder)
    ids = words.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_is_best(plain, model(torch.tensor([ids])).logits)
    logits = peft.PeftModel.from_pretrained(model, adapter)(torch.tensor([ids])).logits
    for choice in adapted:
        assert_is_best(choice, logits)


def test_embeddings_match_sentence_transformers():
    with serve(MINILM, http_port=0) as server:
        data = post(server, "/v1/embeddings", {"input": TEXTS}).ok()["data"]
    expected = SentenceTransformer(MINILM, device="cpu").encode(TEXTS)
    assert largest_error([each["embedding"] for each in data], expected) < 1e-5


def test_dimensions_shorten_a_matryoshka_models_vectors(tmp_path):
    folder = foreign.write_causal(
        "llama", tmp_path, transformers.AutoModel, matryoshka_dimensions=[8]
    )
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    model = transformers.AutoModel.from_pretrained(folder)
    last = torch.stack([model(torch.tensor([ids]))[0][0, -1, :8] for ids in inputs])
    with serve(folder, http_port=0, is_embedding=True) as server:
        data = post(server, "/v1/embeddings", {"input": TEXTS, "dimensions": 8}).ok()["data"]
    expected = torch.nn.functional.normalize(last.detach())
    assert largest_error([each["embedding"] for each in data], expected) < 1e-4


def test_a_cross_encoder_ranks_documents():
    query, documents = "How big is Berlin?", ["Cats purr.", "Berlin has 3.7 million people."]
    with serve(RERANKER, http_port=0) as server:
        ranked = post(server, "/v1/rerank", {"query": query, "documents": documents}).ok()
    assert [(each["index"], each["document"]) for each in ranked] == [*enumerate(documents)][::-1]
    words = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    for each in ranked:
        inputs = words(query, each["document"], return_tensors="pt")
        assert each["score"] == pytest.approx(model(**inputs).logits.item(), abs=TOLERANCE)
        assert each["meta_info"]["prompt_tokens"] == inputs["input_ids"].shape[1]
