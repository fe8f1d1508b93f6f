"""Qwen's vision models beside transformers' own forward pass, which works out its own positions."""

import io
import json
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import grpc
import pytest
import torch
from PIL import Image

from sglang_ref_server import image_files
from sglang_ref_server.config import StartupError
from sglang_ref_server.model.hf.images.qwen import Qwen2Vl
from sglang_ref_server.model.hf.loading import load_processor
from tests.support import vllm, vllm_native, zoo_qwen
from tests.support.answers import ask_together
from tests.support.http import post
from tests.support.oracle import TOLERANCE
from tests.support.pictures import picture, png
from tests.support.servers import serve
from tests.support.upstream import completes, connect, refusal, request
from tests.support.zoo_checks import Prompt, Reference, check_every_way
from tests.support.zoo_qwen import IMAGE, image, preprocessed, prompt, tensor_data

pytestmark = pytest.mark.thorough

TWO = prompt(b"See ", image(0, 2, 5), b" and ", image(1, 4, 3), b". So")
PROMPTS = [TWO, prompt(b"Only some text"), prompt(image(2, 3, 3), b"?", as_files=False)]
MAIN = ("qwen2_5_vl", "qwen3_vl", "qwen3_5")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda kind: zoo_qwen.write(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="module")
def seer(folders):
    folder = folders("qwen3_vl")
    with serve(folder, page_size=4, chunked_prefill_size=9, http_port=0) as server:
        reference = Reference(folder)

        def check(asked, **fields):
            (answer,) = ask_together(server, [asked.request(4, **fields)])
            reference.check(asked, answer)
            return answer

        yield SimpleNamespace(folder=folder, server=server, reference=reference, check=check)


@pytest.mark.parametrize("kind", MAIN)
def test_images_give_transformers_answers_every_way(folders, kind):
    check_every_way(folders(kind), PROMPTS)


@pytest.mark.parametrize("kind", sorted(zoo_qwen.KINDS.keys() - MAIN))
def test_their_relatives_do_too(folders, kind):
    reference = Reference(folders(kind))
    with serve(folders(kind), chunked_prefill_size=7) as server:
        answers = ask_together(server, [each.request(4) for each in PROMPTS])
    for asked, answer in zip(PROMPTS, answers, strict=True):
        reference.check(asked, answer)


@pytest.mark.parametrize("kind", MAIN)
def test_the_reference_would_notice_another_image_or_rule(folders, kind):
    reference, tensors = Reference(folders(kind)), TWO.tensors
    grids, types = tensors["image_grid_thw"], tensors["mm_token_type_ids"]
    places, _ = reference.model.model.get_rope_index(torch.tensor([TWO.ids]), types, grids)
    right = reference.logprobs(TWO)[-1]

    def distance(**changes):
        return (reference.logprobs(Prompt(TWO.ids, tensors | changes))[-1] - right).abs().max()

    assert distance(position_ids=places) < TOLERANCE
    assert distance(pixel_values=tensors["pixel_values"].flip(0)) > 20 * TOLERANCE
    assert distance(position_ids=places[[0, 2, 1]]) > 20 * TOLERANCE
    assert distance(position_ids=torch.arange(len(TWO.ids))[None]) > 20 * TOLERANCE
    if kind == "qwen3_vl":
        reference.model.model.visual.deepstack_visual_indexes = [0]
        assert distance() > 20 * TOLERANCE


def test_equal_vectors_in_another_grid_are_not_taken_from_the_cache(folders):
    # This tower gives each patch of a plain image the same vector, to the last bit.
    folder, grey = folders("qwen2_vl"), partial(Image.new, "RGB", color="grey")
    wide, tall = (prompt(b"Is", grey(size), b" wide or tall?") for size in [(32, 16), (16, 32)])
    assert wide.ids == tall.ids
    with serve(folder, page_size=2) as server:
        answers = [ask_together(server, [each.request(3)])[0] for each in (wide, tall, tall)]
    assert [each.cached_tokens for each in answers] == [0, 2, 24]
    reference = Reference(folder)
    for asked, answer in zip((wide, tall, tall), answers, strict=True):
        reference.check(asked, answer)


def test_a_cached_prefix_may_end_within_an_image_or_between_two(seer):
    first, second = image(3, 3, 4), image(4, 2, 2)
    seer.check(prompt(b"Two", first, b" then", second, b"!"))
    assert seer.check(prompt(b"Two", first, b" then", image(5, 1, 6))).cached_tokens == 20
    scored = seer.check(prompt(b"Two", first, b" then", second), logprob_start_len=10)
    assert scored.cached_tokens == 8 and len(scored.prompt_logprobs) == 17


def test_a_session_places_each_turn_after_the_images_before_it(seer):
    images, reply = [image(6, 2, 4), image(7, 3, 2)], []
    name = post(seer.server, "/open_session", {"capacity_of_str_len": 0}).ok()
    sent, options = [], {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
    for turn, each in enumerate(images):
        ids = prompt(b"And ", each).sent
        sent += reply + ids
        body = {"input_ids": ids, "image_data": zoo_qwen.data_url(each), "rid": f"turn{turn}"}
        body |= {"session_params": {"id": name, "rid": "turn0" if turn else None}}
        body |= {"sampling_params": options, "return_logprob": True}
        found = post(seer.server, "/generate", body).ok()
        reply = found["output_ids"]
    logprobs = [each[0] for each in found["meta_info"]["output_token_logprobs"]]
    seer.reference.check(zoo_qwen.expanded(sent, images), zoo_qwen.answer(reply, logprobs))


def test_files_may_come_with_a_prompt_that_is_expanded_already(seer):
    seer.check(replace(TWO, sent=None))
    at = TWO.ids.index(IMAGE)
    message = refused(seer.server, TWO.ids[:at] + TWO.ids[at + 1 :], **TWO.fields["mm_inputs"])
    assert message.startswith("mm_inputs.image_data: ") and "21 times" in message


def test_the_vllm_service_takes_grids_too(seer):
    inputs = preprocessed(TWO.tensors)
    counts = {"patches_per_image": tensor_data(torch.tensor([40, 48]))}
    inputs["model_specific_tensors"] |= counts
    for each in (inputs["pixel_values"], *inputs["model_specific_tensors"].values()):
        each["inline"] = each.pop("data")
    with serve(seer.folder, protocol="vllm") as server, vllm.connect(server.address) as stub:
        found = vllm.generate(stub, TWO.ids, mm_inputs=inputs, logprobs=0)
    answer = zoo_qwen.answer(found.output_ids, found.output_logprobs.token_logprobs)
    seer.reference.check(TWO, answer)


def test_vllms_own_service_takes_files(seer):
    files = TWO.fields["mm_inputs"]["image_data"]
    media = [{"modality": "MODALITY_IMAGE", "raw_bytes": file} for file in files]
    with vllm_native.served(seer.folder) as worker:
        found = worker.generate(TWO.sent, media=media, output_logprobs=True).outputs
    seer.reference.check(TWO, zoo_qwen.answer(found.token_ids, found.logprobs))


def test_both_halves_of_a_disaggregated_call_need_the_same_grids(seer):
    prefill = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
    with (
        serve(seer.folder, **prefill) as first,
        serve(seer.folder, disaggregation_mode="decode") as second,
        connect(first.address) as prefiller,
        connect(second.address) as decoder,
    ):

        def start(room, *halves):
            where = {"bootstrap_host": "127.0.0.1", "bootstrap_port": first.bootstrap_port}
            fields = {"disaggregated_params": where | {"bootstrap_room": room}}
            fields |= {"return_logprob": True, "max_new_tokens": 4}
            pairs = zip((prefiller, decoder), halves, strict=True)
            return [stub.Generate(request(x.sent, **x.fields | fields)) for stub, x in pairs]

        _, (found,) = map(completes, start(1, TWO, TWO))
        answer = zoo_qwen.answer(found.output_ids, found.output_logprobs.token_logprobs)
        seer.reference.check(TWO, answer)
        calls = start(2, prompt(image(0, 2, 4), b"?"), prompt(image(0, 1, 8), b"?"))
        with pytest.raises(grpc.RpcError, match="differ in their prompts"):
            list(calls[1])


def refused(server, ids, **mm_inputs):
    with connect(server.address) as stub:
        return refusal(stub.Generate(request(ids, mm_inputs=mm_inputs)))


def test_bad_tensors_are_refused_by_name(seer):
    good, pixels = [[1, 4, 10], [1, 8, 6]], TWO.tensors["pixel_values"]

    def message(ids=TWO.ids, pixels=pixels, **tensors):
        tensors = {name: tensor_data(torch.tensor(each)) for name, each in tensors.items()}
        inputs = {"pixel_values": tensor_data(pixels), "model_specific_tensors": tensors}
        return refused(seer.server, ids, **inputs)

    assert message() == "mm_inputs.model_specific_tensors: this model needs image_grid_thw"
    for grids, reason in [
        ([1, 4, 22], "shape [images, 3]"),
        ([[1.0, 4.0, 22.0]], "must be integers"),
        ([[2, 4, 10], [1, 2, 4]], "video is not served"),
        ([[1, 4, 10], [1, 3, 16]], "image_grid_thw[1] must be positive multiples of 2"),
        ([[1, -4, -22]], "positive multiples"),
        ([*good, [1, 0, 2]], "positive multiples"),
        ([*good, [1, 2**32, 2**32]], f"calls for {2**64 + 88} patches"),
        (good[:1], "calls for 40 patches, but pixel_values has 88"),
        ([[1, 2, 2]] * 89, "has 89 images"),
    ]:
        found = message(image_grid_thw=grids)
        assert found.startswith("mm_inputs.model_specific_tensors: ") and "image_grid_thw" in found
        assert reason in found, found
    assert "takes no 'video_grid_thw'" in message(image_grid_thw=good, video_grid_thw=good)
    assert "patches_per_image disagrees" in message(image_grid_thw=good, patches_per_image=[48, 40])
    for changes, reason in [
        ({"pixels": pixels[None]}, "the shape must be [patches, 96]"),
        ({"pixels": pixels.long()}, "must hold normalised floats"),
        ({"pixels": pixels * torch.nan}, "not numbers"),
        ({"ids": TWO.sent}, "has 2 image tokens, but the images fill 22"),
        ({"ids": [*TWO.ids, IMAGE]}, "has 23 image tokens, but the images fill 22"),
        ({"image_grid_thw": good[::-1]}, "image 0 fills 12 tokens, which must stand together"),
    ]:
        found = message(**{"image_grid_thw": good} | changes)
        assert found.startswith("mm_inputs.pixel_values: ") and reason in found, found
    assert refused(seer.server, [1], video_data=[b"a"]).startswith("mm_inputs.video_data: ")
    seer.check(TWO)


def test_an_image_that_cannot_fit_is_refused_from_its_header(seer, monkeypatch):
    file = png(Image.new("1", (8 * 25, 8 * 20)))
    fitting = request([1] * 11 + [IMAGE], max_new_tokens=1, mm_inputs={"image_data": [file]})
    with connect(seer.server.address) as stub:
        assert list(stub.Generate(fitting))[-1].complete.prompt_tokens == 511
    monkeypatch.delattr(image_files, "decode")
    assert "has over 511 tokens" in refused(seer.server, [1] * 12 + [IMAGE], image_data=[file])


_SIZES = {"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2}
_OLD = _SIZES | {"min_pixels": 3136, "max_pixels": 50176}
_NEW = _SIZES | {"size": {"shortest_edge": 3136, "longest_edge": 50176}}
_TOWER = SimpleNamespace(patch_size=14, temporal_patch_size=2, spatial_merge_size=2)


def family(folder, name, settings):
    (folder / name).write_text(json.dumps(settings))
    config = SimpleNamespace(image_token_id=IMAGE, vision_config=_TOWER)
    return Qwen2Vl(config, partial(load_processor, folder))


@pytest.mark.parametrize(
    "settings",
    [
        _OLD | {"image_processor_type": "Qwen2VLImageProcessor"},
        _OLD | {"image_processor_type": "Qwen2_5_VLImageProcessor"},
        _OLD | {"size": {"min_pixels": 3136, "max_pixels": 50176}},
        _OLD | {"size": {"shortest_edge": 3136, "longest_edge": 12845056}},
        _NEW | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        _NEW | {"min_pixels": None, "max_pixels": None, "device": None, "crop_size": None},
        {"image_processor": _NEW, "video_processor": {}, "processor_class": "Qwen3VLProcessor"},
    ],
)
def test_each_layout_of_the_processors_settings_is_read(tmp_path, settings):
    name = "processor_config.json" if "image_processor" in settings else "preprocessor_config.json"
    qwen = family(tmp_path, name, settings)
    for side, tokens in [(10, 4), (140, 25), (448, 64)]:
        ids, _ = qwen.process(picture(0, (side, side)))
        assert len(ids) == qwen.least_tokens((side, side)) == tokens


def test_a_processor_that_does_not_suit_the_tower_is_blamed_by_key(tmp_path):
    with pytest.raises(StartupError, match="merge_size is 1, but the model takes 2"):
        family(tmp_path, "preprocessor_config.json", _NEW | {"merge_size": 1})


@pytest.mark.slow
def test_a_file_that_goes_to_the_child_process_gives_the_same_answer(seer):
    (tiff := image(8, 2, 3)).save(file := io.BytesIO(), "TIFF")
    asked = prompt(b"A", tiff)
    seer.check(replace(asked, fields={"mm_inputs": {"image_data": [file.getvalue()]}}))
