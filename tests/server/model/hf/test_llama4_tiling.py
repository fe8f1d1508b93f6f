"""Our tiling for Llama 4 gives the same bits as transformers' own, which needs torchvision."""

import hashlib

import pytest

from sglang_ref_server.config import StartupError
from sglang_ref_server.model.hf.images.llama4_tiling import Tiling
from tests.support.pictures import picture

SMALL = {"size": {"height": 28, "width": 28}, "max_patches": 4}
OTHER = {"resample": 3, "image_mean": [0.48, 0.45, 0.4], "image_std": [0.26, 0.25, 0.27]}


# Llama4ImageProcessor of transformers 5.19, on torchvision 0.29.2, gave these aspect_ratios and
# these hashes of pixel_values as float32.
@pytest.mark.parametrize(
    ("settings", "size", "grid", "digest"),
    [
        ({}, (700, 500), (3, 2), "654a756c40de4658"),
        ({"crop_size": None, "size": None}, (100, 80), (1, 1), "50cb6f4f38bd0ac9"),
        (SMALL, (50, 30), (2, 2), "613d104a51b0c24f"),
        (SMALL, (20, 70), (1, 3), "23c6a64d20109c14"),
        (SMALL, (9, 11), (1, 1), "8074cc327eb770c7"),
        (SMALL, (1, 300), (1, 4), "bef3c04667208c54"),
        (SMALL, (97, 131), (2, 2), "dadad7c7e661cf0b"),
        (SMALL | {"resize_to_max_canvas": True}, (9, 20), (1, 3), "163ef86a387d607b"),
        (SMALL | OTHER, (50, 30), (2, 2), "7dd446461f9096e6"),
    ],
)
def test_the_tiles_are_those_of_transformers(settings, size, grid, digest):
    tiling, image = Tiling.of(settings), picture(0, size)
    assert tiling.grid(*image.size) == grid
    assert hashlib.sha256(tiling.cut(image).float().numpy().tobytes()).hexdigest()[:16] == digest


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"height": 2, "width": 3}},
        {"max_patches": 0},
        {"resample": 1},
        {"do_resize": False},
    ],
)
def test_a_setting_that_is_not_served_is_named(settings):
    with pytest.raises(StartupError, match=f"the processor's {min(settings)} of"):
        Tiling.of(settings)
