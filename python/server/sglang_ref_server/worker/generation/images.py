"""From a request's images to its expanded prompt and their vectors, off the event loop."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from grpc import StatusCode

from ...backend import Images, InputError, NoMemoryError
from ...engine.request import Request
from .. import checks, executors, limits
from ..deployment import Deployment
from ..errors import CallError, invalid
from . import media
from .pending import Step


def check_model(field: str, deployment: Deployment) -> None:
    if deployment.capabilities.encode_images is None:
        raise invalid(field, "the loaded model has no image input")


def placeholders(places: Sequence[tuple[int, int]], prompt_length: int) -> list[range]:
    """From offsets and lengths."""
    ranges, end = [], 0
    for offset, length in places:
        if offset < end or not 0 < length <= prompt_length - offset:
            raise invalid(
                "mm_inputs.mm_placeholders",
                f"must be in order, apart, not empty and within the {prompt_length} prompt tokens",
            )
        end = offset + length
        ranges.append(range(offset, end))
    return ranges


def step(field: str, images: Images, urls: Sequence[str], deployment: Deployment) -> Step:
    """With `urls`, their content takes the place of `images.files`."""
    checks.count(field, len(urls), limits.IMAGES)
    for url in urls:
        media.check_url(field, url, allow_remote=deployment.config.allow_remote_media)
    return partial(_encode, field, images, urls, deployment)


async def _encode(
    field: str, images: Images, urls: Sequence[str], deployment: Deployment, request: Request
) -> Request:
    encode = deployment.capabilities.encode_images
    assert encode is not None
    if urls:
        reads = (partial(media.read_url, field, url) for url in urls)
        files = [await executors.run(executors.DOWNLOADS, read) for read in reads]
        images = dataclasses.replace(images, files=files)
    try:
        work = partial(encode, request.prompt, images, deployment.max_prompt_length)
        prompt, inserts = await executors.run(executors.MODEL, work)
    except NoMemoryError as error:
        raise CallError(StatusCode.UNAVAILABLE, str(error)) from None
    except InputError as error:
        field = "mm_inputs.model_specific_tensors" if error.part == "tensors" else field
        raise invalid(field, str(error)) from None
    prompt = checks.prompt("tokenized.input_ids", prompt, deployment)
    conditioning = dataclasses.replace(request.conditioning, inserts=inserts)
    return dataclasses.replace(request, prompt=prompt, conditioning=conditioning)
