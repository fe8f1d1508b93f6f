"""Seeded images for the vision models."""

import io

import numpy as np
from PIL import Image


def picture(seed, size=(50, 30)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()
