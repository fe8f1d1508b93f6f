"""MultimodalInputs to an expanded prompt and the vectors of its images."""

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....backend import Images, RawTensor
from ....engine.request import Request
from ....worker import checks, limits
from ....worker.deployment import Deployment
from ....worker.errors import invalid
from ....worker.generation import images, media
from ....worker.generation.pending import Step

_URLS = "mm_inputs.image_urls"
_ONLY_WITH_PIXELS = ("model_specific_tensors", "mm_placeholders")


def decode_images(
    inputs: pb.MultimodalInputs, request: Request, deployment: Deployment
) -> Step | None:
    """Checks what it can at once, and returns the slow rest: None if there are no images."""
    present = [field.name for field, _ in inputs.ListFields()]
    for name in present:
        if name.startswith(("video", "audio")):
            raise invalid(f"mm_inputs.{name}", f"the loaded model has no {name[:5]} input")
    sources = [name for name in ("pixel_values", "image_data", "image_urls") if name in present]
    if "pixel_values" not in sources and (stray := set(_ONLY_WITH_PIXELS).intersection(present)):
        raise invalid(f"mm_inputs.{min(stray)}", "needs pixel_values")
    if not sources:
        return None
    field = f"mm_inputs.{sources[0]}"
    images.check_model(field, deployment)
    if request.conditioning.inserts:
        raise invalid(field, "cannot be combined with input_embeds")
    token_id = inputs.im_token_id if inputs.HasField("im_token_id") else None
    if "pixel_values" in sources:
        tensors = inputs.model_specific_tensors.items()
        places = [(each.offset, each.length) for each in inputs.mm_placeholders]
        preprocessed = Images(
            pixel_values=_tensor("pixel_values", inputs.pixel_values),
            tensors={name: _tensor("model_specific_tensors", each) for name, each in tensors},
            token_id=token_id,
            placeholders=images.placeholders(places, len(request.prompt)),
        )
        return images.step(field, preprocessed, (), deployment)
    if len(sources) > 1:
        raise invalid(f"{field}, {_URLS}", "send one of them, since their order is not defined")
    checks.count(field, len(inputs.image_data), limits.IMAGES)
    for data in inputs.image_data:
        checks.count(field, len(data), limits.IMAGE_BYTES, "bytes in one image")
    files = Images(files=list(inputs.image_data), token_id=token_id)
    return images.step(field, files, inputs.image_urls, deployment)


def _tensor(name: str, message: pb.TensorData) -> RawTensor:
    return media.raw_tensor(f"mm_inputs.{name}", message.data, message.shape, message.dtype)
