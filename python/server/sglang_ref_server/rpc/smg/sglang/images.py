"""MultimodalInputs as the worker's image input."""

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb

from ....worker.errors import invalid
from ....worker.generation.params import ImageInput, TensorInput

_ONLY_WITH_PIXELS = ("model_specific_tensors", "mm_placeholders")
_TENSORS = "mm_inputs.model_specific_tensors"


def decode_images(inputs: pb.MultimodalInputs) -> ImageInput | None:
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
    token_id = inputs.im_token_id if inputs.HasField("im_token_id") else None
    if "pixel_values" in sources:
        tensors = inputs.model_specific_tensors.items()
        return ImageInput(
            field=field,
            pixel_values=_tensor(field, inputs.pixel_values),
            tensors={name: _tensor(_TENSORS, each) for name, each in tensors},
            tensors_field=_TENSORS,
            placeholders=[(each.offset, each.length) for each in inputs.mm_placeholders],
            placeholders_field="mm_inputs.mm_placeholders",
            token_id=token_id,
        )
    if len(sources) > 1:
        problem = "send one of them, since their order is not defined"
        raise invalid(f"{field}, mm_inputs.image_urls", problem)
    return ImageInput(
        field=field, files=inputs.image_data, urls=inputs.image_urls, token_id=token_id
    )


def _tensor(field: str, message: pb.TensorData) -> TensorInput:
    return TensorInput(field, message.data, message.shape, message.dtype)
