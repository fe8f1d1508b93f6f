import io

import numpy as np
import pytest
from PIL import Image

from sglang_ref_server import image_files
from sglang_ref_server.backend import HeavyImageError, InputError
from sglang_ref_server.cancellation import Cancellation, Cancelled
from tests.support.pictures import picture, png

WHITE, BLACK, RED = [255] * 3, [0] * 3, [255, 0, 0]


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels(data, like_vllm=False, effort="heavy"):
    image = image_files.decode(data, like_vllm=like_vllm, effort=effort)
    return np.asarray(image).tolist()


def row(mode, *values):
    image = Image.new(mode, (len(values), 1))
    for place, value in enumerate(values):
        image.putpixel((place, 0), value)
    if mode == "P":
        image.putpalette([*BLACK, *RED])
    return image


@pytest.mark.parametrize("like_vllm", [False, True])
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (png(row("RGBA", (0, 0, 0, 0), (0, 0, 0, 51), (*RED, 255))), [WHITE, [204] * 3, RED]),
        (saved(row("RGBA", (0, 0, 0, 0), (*RED, 255)), "WEBP", lossless=True), [WHITE, RED]),
        (saved(row("RGBA", (0, 0, 0, 0), (*RED, 255)), "TIFF"), [WHITE, RED]),
        (png(row("LA", (0, 0), (0, 255))), [WHITE, BLACK]),
        (png(row("L", 9, 0), transparency=9), [WHITE, BLACK]),
        (png(row("P", 0, 1)), [BLACK, RED]),
        (png(row("P", 0, 1), transparency=0), [WHITE, RED]),
        (saved(row("P", 0, 1), "GIF", transparency=0), [WHITE, RED]),
        (png(row("1", 0, 1)), [BLACK, WHITE]),
        (saved(row("CMYK", (0, 255, 255, 0), (0, 0, 0, 255)), "TIFF"), [RED, BLACK]),
        (saved(row("CMYK", (0, 255, 255, 0)), "JPEG", quality=100), [RED]),
        (png(row("RGB", tuple(RED)), exif=b"Exif\0\0damaged"), [RED]),
    ],
    ids=lambda _: "",
)
def test_every_kind_of_pixel_becomes_what_a_viewer_shows(data, expected, like_vllm):
    assert pixels(data, like_vllm) == [expected]


@pytest.mark.parametrize(
    ("data", "ours", "vllms"),
    [
        (png(row("I;16", 0, 0x8080, 0xFFFF)), [BLACK, [128] * 3, WHITE], [BLACK, WHITE, WHITE]),
        (saved(row("I;16B", 0, 0x4040), "TIFF"), [BLACK, [64] * 3], [BLACK, WHITE]),
        (png(row("RGB", (0, 0, 0)), transparency=(0, 0, 0)), [WHITE], [BLACK]),
    ],
    ids=["png", "tiff", "colour key"],
)
def test_only_the_stand_in_loses_what_vllm_loses(data, ours, vllms):
    assert (pixels(data), pixels(data, like_vllm=True)) == ([ours], [vllms])


@pytest.mark.parametrize("image", [row("I", 0, 70000), row("F", 0, 0.5), row("F", -3, 9)])
def test_grey_values_without_a_scale_are_refused(image):
    with pytest.raises(InputError, match="no known scale"):
        pixels(saved(image, "TIFF"))


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "JPEG"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (8, 1), (3, 2), (6, 3)])
def test_an_orientation_is_applied_once(kind, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = pixels(saved(picture(0, (4, 6)), kind))
    assert pixels(saved(picture(0, (4, 6)), kind, exif=exif)) == np.rot90(stored, turns).tolist()


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(kind):
    frames = {"save_all": True, "append_images": [row("RGB", (0, 0, 255))], "lossless": True}
    assert pixels(saved(row("RGB", tuple(RED)), kind, **frames)) == [[RED]]


def test_a_thread_gives_up_on_what_it_could_not_leave_in_time(monkeypatch):
    jpeg = saved(picture(0), "JPEG")
    segment = b"\xff\xe1\0\x0aExif\0\0ab"
    assert pixels(jpeg, effort="medium") == pixels(jpeg)
    assert len(pixels(png(Image.new("1", (21, 4096))), effort="medium")) == 4096
    for data in (
        png(Image.new("1", (21, 4097))),
        saved(picture(0), "TIFF"),
        png(picture(0), exif=bytes(1 << 17)),
        jpeg[:2] + segment * 2 + jpeg[2:],
    ):
        with pytest.raises(HeavyImageError):
            pixels(data, effort="medium")
        assert pixels(data)
    monkeypatch.setitem(image_files._SECONDS, "medium", -1)
    with pytest.raises(HeavyImageError):
        pixels(jpeg, effort="medium")


def test_decoding_stops_when_its_caller_leaves():
    caller = Cancellation()
    with pytest.raises(Cancelled):
        caller.run(lambda: (caller.cancel(), pixels(png(picture(0)), effort="medium")))
