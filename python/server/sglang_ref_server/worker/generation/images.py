"""From a request's images to its expanded prompt and their vectors, off the event loop."""

import math
from dataclasses import replace
from functools import partial

from ...backend import Images, InputError, NoMemoryError, RawTensor
from ...engine.request import Request
from .. import checks, downloads, executors, limits
from ..deployment import Deployment
from ..errors import CallError, ErrorKind, invalid
from .params import ImageInput, TensorInput
from .pending import Step
from .prompts import check_prompt

_ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1, "int64": 8, "uint32": 4}
_MOST_DIMENSIONS = 8


def image_step(
    given: ImageInput, prompt_field: str, prompt_length: int, deployment: Deployment
) -> Step:
    """Check at once what can be checked, and return the slow rest."""
    field, encode = given.field, deployment.capabilities.encode_images
    if encode is None:
        raise invalid(field, "the loaded model has no image input")
    checks.count(field, len(given.files) + len(given.urls), limits.IMAGES)
    for data in given.files:
        checks.count(field, len(data), limits.IMAGE_BYTES, "bytes in one image")
    for url in given.urls:
        downloads.check_image_url(field, url, allow_remote=deployment.config.allow_remote_media)
    images = Images(
        pixel_values=given.pixel_values and _tensor(given.pixel_values),
        tensors={name: _tensor(each) for name, each in given.tensors.items()},
        token_id=given.token_id,
        placeholders=_placeholders(given, prompt_length),
    )

    async def step(request: Request) -> Request:
        threads, files = deployment.executors, list(given.files)
        for url in given.urls:
            read = partial(downloads.read_image_url, field, url)
            files.append(await executors.run(threads.downloads, read))
        limit = deployment.max_prompt_length
        work = partial(encode, request.prompt, replace(images, files=files), limit)
        try:
            prompt, inserts = await executors.run(threads.model, work)
        except NoMemoryError as error:
            raise CallError(ErrorKind.UNAVAILABLE, str(error)) from None
        except InputError as error:
            blamed = given.tensors_field if error.part == "tensors" else field
            raise invalid(blamed, str(error)) from None
        prompt = check_prompt(prompt_field, prompt, deployment)
        conditioning = replace(request.conditioning, inserts=inserts)
        return replace(request, prompt=prompt, conditioning=conditioning)

    return step


def _tensor(given: TensorInput) -> RawTensor:
    field, data, shape, dtype = given
    checks.one_of(f"{field}.dtype", dtype, list(_ITEM_BYTES))
    checks.count(f"{field}.shape", len(shape), _MOST_DIMENSIONS)
    if not data or len(data) != math.prod(shape) * _ITEM_BYTES[dtype]:
        raise invalid(f"{field}.data", f"has {len(data)} bytes for a {dtype} {list(shape)}")
    return RawTensor(data, tuple(shape), dtype)


def _placeholders(given: ImageInput, prompt_length: int) -> list[range]:
    ranges, end = [], 0
    for offset, length in given.placeholders:
        if offset < end or not 0 < length <= prompt_length - offset:
            raise invalid(
                given.placeholders_field,
                f"must be in order, apart, not empty and within the {prompt_length} prompt tokens",
            )
        end = offset + length
        ranges.append(range(offset, end))
    return ranges
