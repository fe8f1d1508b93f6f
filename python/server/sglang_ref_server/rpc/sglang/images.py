"""MultimodalInputs to an expanded prompt and the vectors of its images."""

import dataclasses
from collections.abc import Awaitable, Callable
from functools import partial

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ...deployment import Deployment
from ...engine.request import Request
from ...features import Images, InputError, RawTensor
from .. import checks, limits, media, slow_work
from ..errors import invalid

_URLS = "mm_inputs.image_urls"
_ONLY_WITH_PIXELS = ("model_specific_tensors", "mm_placeholders")


def decode_images(
    inputs: pb.MultimodalInputs, request: Request, deployment: Deployment
) -> Callable[[], Awaitable[Request]] | None:
    """Checks what it can at once, and returns the slow rest: None if there are no images."""
    present = [field.name for field, _ in inputs.ListFields()]
    for name in present:
        if name.startswith(("video", "audio")):
            raise invalid(f"mm_inputs.{name}", f"the loaded model has no {name[:5]} input")
    sources = [name for name in ("pixel_values", "image_data", "image_urls") if name in present]
    if sources and deployment.features.encode_images is None:
        raise invalid(f"mm_inputs.{sources[0]}", "the loaded model has no image input")
    if "pixel_values" not in sources and (stray := set(_ONLY_WITH_PIXELS).intersection(present)):
        raise invalid(f"mm_inputs.{min(stray)}", "needs pixel_values")
    if not sources:
        return None
    field, urls = f"mm_inputs.{sources[0]}", []
    if request.conditioning.inserts:
        raise invalid(field, "cannot be combined with input_embeds")
    token_id = inputs.im_token_id if inputs.HasField("im_token_id") else None
    if "pixel_values" in sources:
        images = _preprocessed(inputs, token_id, len(request.prompt))
    elif len(sources) > 1:
        raise invalid(f"{field}, {_URLS}", "send one of them, since their order is not defined")
    else:
        images, urls = (
            Images(files=list(inputs.image_data), token_id=token_id),
            [*inputs.image_urls],
        )
        checks.count(field, len(images.files) + len(urls), limits.IMAGES)
        for data in images.files:
            checks.count(field, len(data), limits.IMAGE_BYTES, "bytes in one image")
        for url in urls:
            media.check_url(_URLS, url, allow_remote=deployment.config.allow_remote_media)
    return partial(_encode, field, images, urls, request, deployment)


def _preprocessed(inputs: pb.MultimodalInputs, token_id: int | None, length: int) -> Images:
    def tensor(name: str, message: pb.TensorData) -> RawTensor:
        return media.raw_tensor(f"mm_inputs.{name}", message.data, message.shape, message.dtype)

    placeholders, end = [], 0
    for each in inputs.mm_placeholders:
        if each.offset < end or not 0 < each.length <= length - each.offset:
            problem = f"must be in order, apart, not empty and within the prompt's {length} tokens"
            raise invalid("mm_inputs.mm_placeholders", problem)
        end = each.offset + each.length
        placeholders.append(range(each.offset, end))
    tensors = inputs.model_specific_tensors.items()
    return Images(
        pixel_values=tensor("pixel_values", inputs.pixel_values),
        tensors={name: tensor("model_specific_tensors", each) for name, each in tensors},
        token_id=token_id,
        placeholders=placeholders,
    )


async def _encode(
    field: str, images: Images, urls: list[str], request: Request, deployment: Deployment
) -> Request:
    encode = deployment.features.encode_images
    assert encode is not None
    if urls:
        reads = (partial(media.read_url, _URLS, url) for url in urls)
        files = [await slow_work.run(slow_work.DOWNLOADS, read) for read in reads]
        images = dataclasses.replace(images, files=files)
    try:
        work = partial(encode, request.prompt, images, deployment.max_prompt_length)
        prompt, inserts = await slow_work.run(slow_work.MODEL, work)
    except InputError as error:
        field = "mm_inputs.model_specific_tensors" if error.part == "tensors" else field
        raise invalid(field, str(error)) from None
    prompt = checks.prompt("tokenized.input_ids", prompt, deployment)
    conditioning = dataclasses.replace(request.conditioning, inserts=inserts)
    return dataclasses.replace(request, prompt=prompt, conditioning=conditioning)
