import base64
import contextlib
import http.server
import json
import threading
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support import vllm, vllm_native
from tests.support.answers import ask
from tests.support.foreign import write_vision
from tests.support.http import post
from tests.support.oracle import TOLERANCE, largest_error
from tests.support.pictures import picture, png
from tests.support.servers import serve
from tests.support.upstream import connect, pb, refusal, request

TEXT = "Two things to compare: <image> and <image>. So"


def tensor(values, dtype="float32"):
    data = values.to(getattr(torch, dtype)).contiguous().view(torch.uint8).numpy().tobytes()
    return {"data": data, "shape": values.shape, "dtype": dtype}


class Seer:
    """A served model beside its oracle."""

    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        self.processor = AutoProcessor.from_pretrained(folder)
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.token = self.model.config.image_token_id

    def inputs(self, images, text=TEXT):
        tensors = dict(self.processor(text=text, images=images, return_tensors="pt"))
        ids = tensors.pop("input_ids")[0].tolist()
        del tensors["attention_mask"]
        short = self.processor.tokenizer.encode(text)
        return SimpleNamespace(ids=ids, short=short, tensors=tensors)

    @torch.inference_mode()
    def check(self, answer, inputs):
        ids = torch.tensor([inputs.ids + answer.ids[:-1]])
        logprobs = self.model(input_ids=ids, **inputs.tensors).logits[0].log_softmax(1)
        best = logprobs[len(inputs.ids) - 1 :].max(dim=1)
        assert answer.ids == best.indices.tolist()
        error = largest_error(answer.logprobs, best.values)
        assert error < TOLERANCE
        return error

    def ask(self, ids, **mm_inputs):
        # The oracle could not read back an image token, so these stop at the first.
        return ask(
            self.server, ids, 5, mm_inputs=mm_inputs, ignore_eos=False, stop_token_ids=[self.token]
        )


@pytest.fixture(scope="module")
def seers(tmp_path_factory):
    with contextlib.ExitStack() as servers:

        def start(kind):
            folder = write_vision(kind, tmp_path_factory.mktemp(kind))
            flags = {"chunked_prefill_size": 11, "page_size": 4, "http_port": 0}
            return Seer(folder, servers.enter_context(serve(folder, **flags)))

        yield cache(start)


@pytest.fixture(params=["llava", "idefics3"])
def seer(seers, request):
    return seers(request.param)


@pytest.mark.shows("GenerateRequest.mm_inputs", "pixel_values", "data", "shape", "image_data")
def test_preprocessed_and_raw_images_match_transformers(seer):
    images = [picture(0), picture(1, (20, 70))]
    inputs = seer.inputs(images)
    tensors = {name: tensor(values) for name, values in inputs.tensors.items()}
    pixels = {"pixel_values": tensors.pop("pixel_values"), "model_specific_tensors": tensors}
    seer.check(seer.ask(inputs.ids, image_data=[b"loses"], **pixels), inputs)
    seer.check(seer.ask(inputs.short, image_data=list(map(png, images))), inputs)


def test_a_session_keeps_the_images_of_its_turns(seers):
    seer, images = seers("llava"), [picture(0), picture(1, (20, 70))]
    urls = [f"data:image/png;base64,{base64.b64encode(png(each)).decode()}" for each in images]
    ids = seer.processor.tokenizer.encode("See <image> here", add_special_tokens=False)
    sampling = {"temperature": 0, "max_new_tokens": 3, "logit_bias": {seer.token: -100}}

    def generate(prompt, image_data, **fields):
        body = {"input_ids": prompt, "image_data": image_data, "return_logprob": True}
        return post(seer.server, "/generate", body | {"sampling_params": sampling} | fields).ok()

    name = post(seer.server, "/open_session", {"capacity_of_str_len": 0}).ok()
    first = generate(ids, urls[:1], rid="first", session_params={"id": name})
    turn = generate(ids, urls[1:], session_params={"id": name, "rid": "first"})["meta_info"]
    whole = generate(ids + first["output_ids"] + ids, urls, cache_salt="apart")["meta_info"]
    assert turn["prompt_tokens"] == whole["prompt_tokens"]
    assert turn["image_tokens"] == whole["image_tokens"] > first["meta_info"]["image_tokens"]
    assert turn["cached_tokens"] >= first["meta_info"]["prompt_tokens"] - 1
    pairs = zip(turn["output_token_logprobs"], whole["output_token_logprobs"], strict=True)
    for got, expected in pairs:
        assert got[:2] == pytest.approx(expected[:2], abs=TOLERANCE)


def test_the_vllm_service_takes_inline_tensors_and_media_references(seer):
    images = [picture(0), picture(1, (20, 70))]
    inputs = seer.inputs(images)
    tensors = {name: tensor(values) for name, values in inputs.tensors.items()}
    tensors = {name: {"inline": each.pop("data"), **each} for name, each in tensors.items()}
    pixels = {"pixel_values": tensors.pop("pixel_values"), "model_specific_tensors": tensors}
    urls = [{"url": f"data:;base64,{base64.b64encode(png(each)).decode()}"} for each in images]
    with serve(seer.folder, protocol="vllm") as server, vllm.connect(server.address) as stub:
        generate = partial(vllm.generate, stub, logprobs=0, stop_token_ids=[seer.token])
        for found in (
            generate(inputs.ids, mm_inputs=pixels),
            generate(inputs.short, media_refs={"items": urls}),
        ):
            logprobs = list(found.output_logprobs.token_logprobs)
            seer.check(SimpleNamespace(ids=list(found.output_ids), logprobs=logprobs), inputs)


def test_vllms_own_service_takes_images_as_bytes_or_as_urls(seer):
    images = [picture(0), picture(1, (20, 70))]
    inputs, files = seer.inputs(images), list(map(png, images))
    urls = [f"data:;base64,{base64.b64encode(each).decode()}" for each in files]
    with vllm_native.served(seer.folder) as worker:
        assert worker.control.GetModelInfo().supports_multimodal
        for sources in (
            [{"raw_bytes": each} for each in files],
            [{"url": urls[0]}, {"data_uri": urls[1]}],
        ):
            media = [{"modality": "MODALITY_IMAGE", **each} for each in sources]
            found = worker.generate(
                inputs.short, media=media, output_logprobs=True, stop_token_ids=[seer.token]
            ).outputs
            answer = SimpleNamespace(ids=list(found.token_ids), logprobs=list(found.logprobs))
            seer.check(answer, inputs)


def test_the_cache_tells_images_apart(seer):
    cached = []
    for seeds in ([2, 3], [2, 3], [2, 4], [4, 3]):
        images = list(map(picture, seeds))
        inputs = seer.inputs(images)
        seer.check(answer := seer.ask(inputs.short, image_data=list(map(png, images))), inputs)
        cached.append(answer.cached_tokens)
    assert cached[1] > cached[2] > cached[3] > 0


@pytest.mark.shows("im_token_id", "mm_placeholders", "offset", "length", "dtype")
def test_placeholders_and_the_token_id_say_where_an_image_goes(seers):
    seer = seers("llava")
    inputs = seer.inputs([picture(5)], "Look: <image>!")
    inputs.tensors["pixel_values"] = rounded = inputs.tensors["pixel_values"].bfloat16().float()
    marked = [ord("o") if token == seer.token else token for token in inputs.ids]
    place = {"offset": inputs.ids.index(seer.token), "length": 16}
    media = {"pixel_values": tensor(rounded, "bfloat16"), "im_token_id": ord("o")}
    seer.check(seer.ask(marked, mm_placeholders=[place], **media), inputs)


@pytest.mark.shows("model_specific_tensors")
def test_a_pixel_mask_reaches_the_model(seers):
    seer = seers("idefics3")
    inputs = seer.inputs([picture(6)], "<image>?")
    pixels, mask = inputs.tensors["pixel_values"], inputs.tensors["pixel_attention_mask"]
    mask[..., 16:] = 0
    extras = {"pixel_attention_mask": tensor(mask, "int64")}
    masked = seer.ask(inputs.ids, pixel_values=tensor(pixels), model_specific_tensors=extras)
    seer.check(masked, inputs)
    assert masked.logprobs != seer.ask(inputs.ids, pixel_values=tensor(pixels)).logprobs


@pytest.mark.shows("image_urls")
def test_data_urls_work_and_others_need_the_flag(seers, tmp_path):
    seer, image = seers("llava"), picture(7)
    inputs = seer.inputs([image], "<image>?")
    data_url = f"data:image/png;base64,{base64.encodebytes(png(image)).decode()}"
    seer.check(seer.ask(inputs.short, image_urls=[data_url]), inputs)

    (tmp_path / "a.png").write_bytes(png(image))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/a.png"
        assert "--allow-remote-media" in refused(seer.server, inputs.short, image_urls=[url])
        with serve(seer.folder, allow_remote_media=True) as server:
            seer.check(ask(server, inputs.short, 1, mm_inputs={"image_urls": [url]}), inputs)
            assert "404" in refused(server, inputs.short, image_urls=[f"{url}x"])
            file_url = (tmp_path / "a.png").as_uri()
            assert "not a data, http" in refused(server, inputs.short, image_urls=[file_url])
        site.shutdown()


def test_a_photo_is_turned_upright_and_laid_on_white(seers):
    seer, image = seers("llava"), picture(8).convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 20, 20))
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    seen = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    inputs = seer.inputs([seen], "<image>?")
    stored = png(image.rotate(180), exif=exif)
    seer.check(seer.ask(inputs.short, image_data=[stored]), inputs)


def refused(server, ids, **mm_inputs):
    with connect(server.address) as stub:
        return refusal(stub.Generate(request(ids, mm_inputs=mm_inputs)))


@pytest.mark.shows("video_urls", "audio_urls", "video_data", "audio_data")
def test_bad_media_is_refused_by_name(seer):
    pixels, good = tensor(torch.ones(1, 3, 32, 32)), png(picture(0))
    for field, reason, inputs in [
        ("video_urls", "no video input", {"video_urls": ["a"]}),
        ("video_data", "no video input", {"video_data": [b"a"]}),
        ("audio_urls", "no audio input", {"audio_urls": ["a"]}),
        ("audio_data", "no audio input", {"audio_data": [b"a"]}),
        ("image_data", "is not one of PNG", {"image_data": [b"text"]}),
        ("image_data", "cannot be read", {"image_data": [good[:-99]]}),
        ("image_data", "there are 2 images", {"image_data": [good] * 2}),
        (
            "image_data",
            "pixels, but the limit",
            {"image_data": [png(Image.new("1", (8001, 8000)))]},
        ),
        ("image_data", "200 times", {"image_data": [png(Image.new("1", (60000, 1)))]}),
        ("image_urls", "base64", {"image_urls": ["data:;base64,a"]}),
        ("pixel_values", "has 1 image tokens", {"pixel_values": pixels}),
        ("pixel_values", "the shape must be", {"pixel_values": tensor(torch.ones(1, 3, 8, 8))}),
        ("pixel_values.dtype", "float32", {"pixel_values": pixels | {"dtype": "object"}}),
        ("pixel_values.data", "bytes", {"pixel_values": pixels | {"shape": [2**31] * 4}}),
        ("mm_placeholders", "within", {"pixel_values": pixels, "mm_placeholders": [{"length": 3}]}),
        (
            "model_specific_tensors",
            "takes no 'grid'",
            {"pixel_values": pixels, "model_specific_tensors": {"grid": pixels}},
        ),
    ]:
        message = refused(seer.server, [1, seer.token], **inputs)
        assert message.startswith(f"mm_inputs.{field}: ") and reason in message, message


@pytest.mark.shows("EmbedRequest.mm_inputs")
def test_embed_takes_images_too(seers):
    seer, image = seers("llava"), picture(9)
    inputs = seer.inputs([image], "<image>?")
    last = seer.model.model(input_ids=torch.tensor([inputs.ids]), **inputs.tensors)[0][0, -1]
    with serve(seer.folder, is_embedding=True) as server, connect(server.address) as stub:
        assert stub.GetModelInfo(pb.GetModelInfoRequest()).supports_vision
        media = {
            "tokenized": {"input_ids": inputs.short},
            "mm_inputs": {"image_data": [png(image)]},
        }
        reply = stub.Embed(pb.EmbedRequest(request_id="e", **media))
    assert reply.prompt_tokens == len(inputs.ids)
    assert largest_error(list(reply.embedding), last / last.norm()) < 1e-4


@pytest.mark.slow
def test_the_real_smolvlm(record_property):
    name, image = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (400, 90), "red")
    with serve(name) as server:
        seer = Seer(name, server)
        text = "<|im_start|>User:<image>Name the colour.<end_of_utterance>\nAssistant:"
        inputs = seer.inputs([image], text)
        answer = ask(server, inputs.short, 6, mm_inputs={"image_data": [png(image)]})
    record_property("error", seer.check(answer, inputs))
    assert "red" in seer.processor.decode(answer.ids).lower()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llava", {"resample": 0, "image_mean": [0.1, 0.2, 0.9], "rescale_factor": 0.01}),
        ("llava", {"do_normalize": False, "size": {"height": 32, "width": 32}}),
        ("llava", {"image_processor_type": "LlavaImageProcessor", "do_pad": True}),
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"do_resize": False, "do_pad": False}),
        ("idefics3", {"size": {"height": 40, "width": 70}}),
    ],
)
def test_the_settings_of_the_processor_are_honoured(seers, tmp_path, kind, settings):
    path = write_vision(kind, tmp_path) / "processor_config.json"
    values = json.loads(path.read_text())
    values["image_processor"] |= settings
    path.write_text(json.dumps(values))
    images = [picture(0), picture(1, (20, 70))]
    with serve(tmp_path) as server:
        seer, files = Seer(tmp_path, server), list(map(png, images))
        inputs = seer.inputs(images)
        seer.check(answer := seer.ask(inputs.short, image_data=files), inputs)
    assert answer.logprobs != seers(kind).ask(inputs.short, image_data=files).logprobs
