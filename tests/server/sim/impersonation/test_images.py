"""Images fill the tokens that transformers' processors write, and change the noise."""

import io
import json
import random

import pytest
import torch
import transformers
from PIL import Image

from sglang_ref_server.sim.impersonation.image_layouts import read_layout
from sglang_ref_server.sim.impersonation.settings import Settings
from sglang_scheduler import SchedulerError
from sglang_scheduler.text import Tokenizer
from tests.support import zoo_gemma, zoo_qwen
from tests.support.checkpoints import hub_folder
from tests.support.pictures import picture, png
from tests.support.upstream import completes, connect, request

from .models import ask, impersonate, write

IMAGE = 1000
VISION = {"model_type": "qwen2_5_vl", "vision_config": {"patch_size": 14}, "image_token_id": IMAGE}
PROMPT = [*range(40, 56), IMAGE, *range(40, 80)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with impersonate(write(tmp_path_factory.mktemp("vision"), **VISION)) as server:
        yield server


def saved(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_pixels_decide_the_noise_and_the_cache(server):
    first, second = picture(1, (112, 112)), picture(2, (112, 112))
    answer, cached = ask(server, PROMPT, images=[png(first)])
    assert cached == 0 and ask(server, PROMPT, images=[saved(first, "BMP")]) == (answer, 64)
    other, cached = ask(server, PROMPT, images=[png(second)])
    assert other != answer and cached == 16
    assert server.client.generate(PROMPT, images=[png(first)]).usage.prompt_tokens == 56 + 16
    with pytest.raises(SchedulerError, match="image 0 is not one of PNG"):
        ask(server, PROMPT, images=[b"no image"])


@pytest.mark.thorough
def test_a_heavy_file_is_decoded_in_a_child(server):
    answers = [ask(server, PROMPT, images=[saved(picture(3), kind)]) for kind in ("TIFF", "PNG")]
    assert answers[0][0] == answers[1][0]


def test_a_gateways_preprocessed_pixels_are_taken(server):
    def answer(value):
        tensors = {"pixel_values": torch.full((16, 8), value), "image_grid_thw": torch.ones(1, 3)}
        fields = {"mm_inputs": zoo_qwen.preprocessed(tensors), "ignore_eos": True}
        with connect(server.address) as stub:
            sent = request([5, *[IMAGE] * 4, 6], max_new_tokens=8, **fields)
            return completes(stub.Generate(sent))[0].output_ids

    assert answer(1.0) == answer(1.0) != answer(2.0)


@pytest.mark.thorough
def test_an_unknown_family_gets_a_fixed_count_and_a_broken_one_only_text(tmp_path, caplog):
    with impersonate(write(tmp_path, **VISION | {"model_type": "novel"})) as server:
        assert server.client.generate([IMAGE], images=[png(picture(1))]).usage.prompt_tokens == 256
    assert "does not know how 'novel' lays out images" in caplog.text
    with impersonate(write(tmp_path, **VISION | {"image_token_id": None})) as server:
        assert not server.client.model_info().supports_vision
    assert "only text is served: config.json must state a positive image_token_id" in caplog.text


def layout_of(folder):
    settings = Settings(json.loads((folder / "config.json").read_text()))
    return read_layout(folder, settings, Tokenizer.load(folder))


def blanks(count, longest):
    chance = random.Random(0)
    sizes = [(chance.randrange(8, longest), chance.randrange(8, longest)) for _ in range(count)]
    return [Image.new("RGB", size) for size in [*sizes, (9, 9), (64, 64), (800, 8), (8, 800)]]


@pytest.mark.slow
def test_qwens_tokens(tmp_path):
    layout = layout_of(write(tmp_path, **VISION))
    for image in blanks(30, 1800):
        grid = transformers.Qwen2VLImageProcessorPil()([image])["image_grid_thw"][0]
        assert layout.tokens(*image.size) == (IMAGE,) * int(grid[1] * grid[2] // 4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4_small", "llama4"])
def test_gemmas_and_llamas_tokens(tmp_path, name):
    seer = zoo_gemma.Seer(name, tmp_path)
    with impersonate(tmp_path) as server:
        for image in blanks(20, 300):
            prompt = seer.prompt("a\n{}\n\nb", image)
            options = {"images": [png(image)], "prompt_logprobs": True, "max_new_tokens": 0}
            scored = server.client.generate(prompt.sent, **options).prompt_logprobs
            assert [each.token_id for each in scored] == prompt.ids


@pytest.mark.slow
def test_smolvlms_tokens():
    folder = hub_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    layout, processor = layout_of(folder), transformers.AutoProcessor.from_pretrained(folder)
    for image in blanks(8, 3000):
        made = processor(text="<image>", images=[image], add_special_tokens=False)
        assert layout.tokens(*image.size) == tuple(made["input_ids"][0])
