"""The forms that `image_data` takes."""

from typing import Any

from ...worker import checks, limits
from ...worker.generation.params import ImageInput
from ..fields import Fields, typed

_FIELD = "image_data"
_OPTIONS = ("format", "max_dynamic_patch", "min_dynamic_patch", "preprocess_kwargs")


def images_of(prompt: Fields) -> ImageInput | None:
    given = prompt.values.get(_FIELD)
    items = given if isinstance(given, list) else [given]
    checks.count(_FIELD, len(items), limits.IMAGES)
    urls = [_url(item) for item in items if item is not None]
    return ImageInput(field=_FIELD, urls=urls) if urls else None


def _url(item: Any) -> str:
    if isinstance(item, dict):
        reference = Fields(item, f"{_FIELD}.")
        reference.refuse(*_OPTIONS)
        item = reference.need("url", str)
    source = typed(_FIELD, item, str)
    # Base64 has neither character. What has one is a URL or a path, which the worker refuses.
    is_bare = not any(mark in source[: limits.PATH_CHARS] for mark in ":.")
    return f"data:;base64,{source}" if is_bare else source
