"""/generate, /encode and /classify on small checkpoints, beside transformers."""

import base64

import peft
import pytest
import torch
import transformers
from torch.nn.functional import normalize
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import foreign
from tests.support.checkpoints import random_prompts
from tests.support.http import post
from tests.support.oracle import TOLERANCE, Oracle, largest_error
from tests.support.pictures import picture, png
from tests.support.servers import serve

pytestmark = pytest.mark.thorough

(PROMPT,) = random_prompts(9)
TEXTS = ["Hello world", "Zwei Äpfel"]
ASKED = {
    "sampling_params": {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True},
    "return_logprob": True,
}


def logprobs(entries):
    return [logprob for logprob, _, _ in entries]


def generate(server, **fields):
    return post(server, "/generate", ASKED | fields).ok()


@pytest.fixture(scope="module")
def llama(checkpoint, tmp_path_factory):
    folder = checkpoint("llama")
    adapter = foreign.write_adapter(folder, tmp_path_factory.mktemp("adapter"))
    with serve(folder, http_port=0, lora_paths=(f"a={adapter}",)) as server:
        server.folder, server.adapter, server.oracle = folder, adapter, Oracle(folder)
        yield server


def test_every_kind_of_logprob_and_the_hidden_states(llama):
    fields = {"logprob_start_len": 0, "top_logprobs_num": 3, "token_ids_logprob": [4, 2]}
    reply = generate(llama, input_ids=PROMPT, return_hidden_states=True, **fields)
    meta, tokens = reply["meta_info"], [*PROMPT, *reply["output_ids"]]
    rows = llama.oracle.logprobs(tokens)[:-1]
    own, tops, named = (
        meta[f"input_{kind}"][1:] + meta[f"output_{kind}"]
        for kind in ("token_logprobs", "top_logprobs", "token_ids_logprobs")
    )
    assert reply["output_ids"] == rows[-3:].argmax(dim=1).tolist()
    assert largest_error(logprobs(own), llama.oracle.scores(tokens)) < TOLERANCE
    assert largest_error(list(map(logprobs, tops)), rows.topk(3).values) < TOLERANCE
    assert largest_error(list(map(logprobs, named)), rows[:, [4, 2]]) < TOLERANCE
    of_prompt, *later = meta["hidden_states"]
    states = llama.oracle.model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0]
    assert len(later) == 2 and largest_error([*of_prompt, *later], states) < TOLERANCE


def test_embeddings_stand_for_their_tokens(llama):
    prompts = [PROMPT, PROMPT[::-1]]
    embeds = llama.oracle.model.get_input_embeddings()(torch.tensor(prompts)).tolist()
    for ids, reply in zip(prompts, generate(llama, input_embeds=embeds), strict=True):
        expected = llama.oracle.scores([*ids, *reply["output_ids"]])[-3:]
        found = logprobs(reply["meta_info"]["output_token_logprobs"])
        assert largest_error(found, expected) < TOLERANCE


def test_each_prompt_has_its_own_adapter(llama):
    adapted = Oracle(llama.folder)
    adapted.model = peft.PeftModel.from_pretrained(adapted.model, llama.adapter)
    replies = generate(llama, input_ids=[PROMPT] * 2, lora_path=["a", None], logprob_start_len=0)
    for oracle, reply in zip((adapted, llama.oracle), replies, strict=True):
        found = logprobs(reply["meta_info"]["input_token_logprobs"][1:])
        assert largest_error(found, oracle.scores(PROMPT)) < TOLERANCE


def test_images_in_each_form(tmp_path):
    folder, text = foreign.write_vision("llava", tmp_path), "<image>What?"
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    bare = [base64.b64encode(png(picture(seed))).decode() for seed in range(3)]
    forms = [bare[0], [f"data:image/png;base64,{bare[1]}"], {"url": f"data:;base64,{bare[2]}"}]
    with serve(folder, http_port=0) as server:
        replies = [generate(server, text=text, image_data=each) for each in forms]
        together = generate(server, text=[text] * 3, image_data=bare)
    for seed, reply in [*enumerate(replies), *enumerate(together)]:
        inputs = processor(images=picture(seed), text=text, return_tensors="pt")
        best = model(**inputs).logits[0, -1].log_softmax(0).max(0)
        meta = reply["meta_info"]
        assert meta["output_token_logprobs"][0][:2] == pytest.approx(
            [best.values.item(), best.indices.item()], abs=TOLERANCE
        )
        assert meta["prompt_tokens"] == inputs["input_ids"].shape[1]
        assert meta["image_tokens"] == (inputs["input_ids"] == model.config.image_token_id).sum()


def test_encode_gives_unit_vectors_of_the_size_that_the_config_allows(tmp_path, llama):
    folder = foreign.write_causal("llama", tmp_path, AutoModel, matryoshka_dimensions=[8])
    inputs = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    oracle = AutoModel.from_pretrained(folder)
    last = torch.stack([oracle(torch.tensor([ids]))[0][0, -1] for ids in inputs])
    with serve(folder, http_port=0, is_embedding=True) as server:
        for fields in ({"text": TEXTS}, {"input_ids": inputs}, {"text": TEXTS, "dimensions": 8}):
            replies = post(server, "/encode", fields).ok()
            expected = normalize(last[:, : fields.get("dimensions")])
            assert largest_error([each["embedding"] for each in replies], expected) < 1e-4
        meta = post(server, "/encode", {"text": TEXTS[0], "rid": "e"}).ok()["meta_info"]
        assert (meta["id"], meta["prompt_tokens"]) == ("e", len(inputs[0]))
        assert meta["finish_reason"] == {"type": "length", "length": 0, "ignored_stop": None}
        for field, fields in [
            ("dimensions", {"dimensions": 9}),
            ("text", {"text": ["a", ""]}),
            ("text, input_ids", {"input_ids": [1]}),
            ("lora_path", {"lora_path": "a"}),
            ("embedding_truncate", {"embedding_truncate": "END"}),
            ("is_cross_encoder_request", {"is_cross_encoder_request": True}),
        ]:
            reply = post(server, "/encode", {"text": "a"} | fields)
            assert reply.status == 400 and reply.message.startswith(f"{field}: "), reply.text
        assert post(server, "/generate", {"text": "a"}).status == 400
    assert "--is-embedding" in post(llama, "/encode", {"text": "a"}).message


def test_classify_gives_the_logits(tmp_path):
    loader = AutoModelForSequenceClassification
    folder = foreign.write_causal("llama", tmp_path, loader, num_labels=3)
    expected = loader.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0]
    with serve(folder, http_port=0) as server:
        found = post(server, "/classify", {"input_ids": PROMPT}).ok()["embedding"]
    assert largest_error(found, expected) < TOLERANCE


def test_a_cross_encoder_gives_a_number_for_each_pair(tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 1}
    config = AutoConfig.for_model("bert", vocab_size=263, intermediate_size=32, **shape)
    oracle = AutoModelForSequenceClassification.from_config(config).eval()
    folder, pairs = foreign.save(oracle, tmp_path), [TEXTS, TEXTS[::-1]]
    words = AutoTokenizer.from_pretrained(folder)
    expected = [oracle(**words(*pair, return_tensors="pt")).logits.item() for pair in pairs]
    with serve(folder, http_port=0) as server:
        replies = post(server, "/classify", {"text": pairs, "is_cross_encoder_request": True}).ok()
    assert [each["embedding"] for each in replies] == pytest.approx(expected, abs=TOLERANCE)
