"""The limits on images, and how one request's images stand to other callers'."""

import base64
import contextlib
import json
import threading
from functools import cache

import grpc
import pytest
from PIL import Image

from sglang_ref_server import image_files
from sglang_ref_server.cancellation import on_cancel, stop_if_cancelled
from sglang_ref_server.worker import limits
from tests.support.foreign import write_vision
from tests.support.pictures import picture, png
from tests.support.servers import eventually, serve
from tests.support.sites import site
from tests.support.upstream import completes, connect, refusal, request

SMALL = png(picture(0))
CONTEXT = 64 * 16 + 2  # An image takes 16 tokens of LLaVA's.


class Caller:
    def __init__(self, server, stub):
        self.server, self.stub = server, stub
        self.encoder = server.deployment.capabilities.images

    def send(self, *images, words=1):
        field = "image_urls" if isinstance(images[0], str) else "image_data"
        prompt = [1] * words + [self.encoder.token_id] * len(images)
        return self.stub.Generate(request(prompt, max_new_tokens=1, mm_inputs={field: images}))

    def tokens(self, *images, **options):
        return completes(self.send(*images, **options))[0].prompt_tokens


def edit(path, change):
    change(values := json.loads(path.read_text()))
    path.write_text(json.dumps(values))


@contextlib.contextmanager
def calling(folder, **flags):
    with serve(folder, **flags) as server, connect(server.address) as stub:
        yield Caller(server, stub)


@pytest.fixture(scope="module")
def callers(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(kind):
            folder = write_vision(kind, tmp_path_factory.mktemp(kind))
            longer = {"max_position_embeddings": CONTEXT}
            edit(folder / "config.json", lambda values: values["text_config"].update(longer))
            return stack.enter_context(calling(folder, allow_remote_media=True))

        yield cache(start)


@pytest.fixture
def llava(callers):
    return callers("llava")


def blank(width, height):
    return png(Image.new("1", (width, height)))


def data_url(file):
    return f"data:;base64,{base64.b64encode(file).decode()}"


def test_the_count_and_the_shape_of_images(llava):
    assert llava.tokens(*[SMALL] * 64) == CONTEXT - 1
    assert "65 entries, but the limit is 64" in refusal(llava.send(*[SMALL] * 65))
    assert llava.tokens(blank(400, 2), blank(2, 400)) == 33
    for size in ((401, 2), (2, 401)):
        assert "image 1 cannot be read: one side" in refusal(llava.send(SMALL, blank(*size)))


@pytest.mark.slow
def test_the_bytes_of_an_image_in_each_form(llava):
    full = SMALL.ljust(32 << 20, b"\0")
    with site(full) as fitting, site(full + b"\0") as larger:
        for below, above in (
            (full, full + b"\0"),
            (data_url(full), data_url(full + b"\0")),
            (fitting.url, larger.url),
        ):
            assert llava.tokens(below, below) == 33
            assert "the limit is 33554432" in refusal(llava.send(below, above))
        assert llava.tokens(*[fitting.url] * 64) == CONTEXT - 1


@pytest.mark.slow
def test_the_pixels_of_an_image(llava):
    assert llava.tokens(blank(8000, 8000)) == 17
    assert "64008000 pixels, but the limit" in refusal(llava.send(SMALL, blank(8000, 8001)))


@pytest.mark.slow
def test_a_heavy_image_gives_the_vectors_that_a_light_one_would(callers):
    encoder = callers("idefics3").encoder
    light, heavy = (
        encoder.preprocess(SMALL, CONTEXT, like_vllm=False, effort=each)
        for each in ("light", "heavy")
    )
    assert light[0] == heavy[0]
    assert list(map(encoder.encode, light[1])) == list(map(encoder.encode, heavy[1]))


def test_a_prompt_that_cannot_fit_is_refused_before_any_download(llava):
    with site(SMALL) as web:
        message = refusal(llava.send(*[web.url] * 64, words=CONTEXT - 64 * 15))
        assert f"has over {CONTEXT - 1} tokens" in message and not web.asked


def test_headers_tell_that_the_tiles_cannot_fit(callers, monkeypatch):
    caller, square = callers("idefics3"), blank(70, 70)
    words = CONTEXT - caller.tokens(square, square, square)
    assert caller.tokens(square, square, square, words=words) == CONTEXT - 1
    assert "has over" in refusal(caller.send(square, square, square, words=words + 1))
    monkeypatch.delattr(image_files, "decode")
    for form in (square, data_url(square)):  # Each has five tiles of four tokens.
        assert "has over" in refusal(caller.send(form, form, form, words=CONTEXT - 60))


def test_a_slow_site_keeps_no_other_waiting_and_is_left_with_its_callers(llava, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_FETCH_SECONDS", 1000)
    with site() as slow, site(SMALL) as quick:
        calls = [llava.send(f"{slow.url}/body") for _ in range(40)]
        engine = llava.server.worker.engine
        eventually(lambda: engine.open_requests == 40 and len(slow.open) == 8)
        assert llava.tokens(quick.url) == llava.tokens(data_url(SMALL)) == 17
        assert len(slow.asked) == 8
        for call in calls:
            call.cancel()
        eventually(lambda: not (slow.open or engine.open_requests))
        monkeypatch.setattr(limits, "IMAGE_FETCH_SECONDS", 0.05)
        assert "it took over" in refusal(llava.send(f"{slow.url}/headers"))


def test_downloads_from_all_sites_together_are_limited(llava, monkeypatch):
    monkeypatch.setattr(limits, "IMAGE_FETCH_SECONDS", 1000)
    engine = llava.server.worker.engine
    with contextlib.ExitStack() as stack:
        *slow, quick = (stack.enter_context(site(SMALL)) for _ in range(5))
        calls = [llava.send(f"{web.url}/silent") for web in slow for _ in range(8)]
        eventually(lambda: sum(len(web.open) for web in slow) == 32)
        late = llava.send(quick.url)
        eventually(lambda: engine.open_requests == 33)
        assert llava.tokens(SMALL) == 17 and not quick.asked
        calls.pop().cancel()
        assert completes(late)
        for call in calls:
            call.cancel()
        eventually(lambda: not engine.open_requests)


@pytest.mark.parametrize(("slow", "side"), [("medium", 1537), ("heavy", 4097)])
def test_large_images_keep_neither_small_ones_nor_an_update_waiting(llava, monkeypatch, slow, side):
    busy, preprocess = [], llava.encoder.preprocess

    def endless(*arguments, effort, **options):
        if effort != slow:
            return preprocess(*arguments, effort=effort, **options)
        with on_cancel((left := threading.Event()).set):
            busy.append(left)
            left.wait()
        busy.remove(left)
        return stop_if_cancelled()

    monkeypatch.setattr(llava.encoder, "preprocess", endless)
    calls = [llava.send(blank(side, 21)) for _ in range(10)]
    engine = llava.server.worker.engine
    eventually(lambda: busy and engine.open_requests == 10)
    assert llava.tokens(SMALL) == 17
    weights = llava.server.deployment.capabilities.weights
    name = min(weights.shapes)
    staged = weights.stage({name: weights.read(name)})
    engine.core.call(lambda _: weights.prepare_swap(staged, with_checksum=False).commit()).result()
    for call in calls:
        call.cancel()
    eventually(lambda: not (busy or engine.open_requests))


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("PIL.ImageFile.ImageFile.load_prepare", MemoryError()),
        ("torch.nn.Conv2d.forward", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
    ],
)
def test_a_shortage_of_memory_is_reported_as_such(llava, monkeypatch, target, error):
    def fail(*_):
        raise error

    file = png(picture(77))
    llava.encoder.clear_cache()
    with monkeypatch.context() as patch:
        patch.setattr(target, fail)
        refusal(llava.send(file), grpc.StatusCode.RESOURCE_EXHAUSTED)
    assert llava.tokens(file) == 17


@pytest.mark.parametrize(
    ("key", "value"),
    [("patch_size", None), ("num_additional_image_tokens", 0), ("do_center_crop", False)],
)
def test_a_processor_that_does_not_suit_its_model_is_blamed_by_key(llava, monkeypatch, key, value):
    processor = llava.encoder.family.processor
    monkeypatch.setattr(
        processor if hasattr(processor, key) else processor.image_processor, key, value
    )
    llava.encoder.clear_cache()
    assert key in refusal(llava.send(SMALL))
