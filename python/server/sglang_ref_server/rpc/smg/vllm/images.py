"""A request's tensors or media references as the worker's image input."""

from sglang_scheduler.proto.vllm import common_pb2 as common
from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....worker.errors import invalid, quote
from ....worker.generation.params import ImageInput, TensorInput

_MAIN_TENSOR = "pixel_values"
_TENSORS = "mm_inputs.model_specific_tensors"


def decode_images(message: pb.GenerateRequest) -> ImageInput | None:
    if message.extra_mm_inputs:
        raise invalid("extra_mm_inputs", "the loaded model has no second modality")
    inputs, references = message.mm_inputs, message.media_refs.items
    if not (references or inputs.ListFields()):
        return None
    field = "media_refs" if references else "mm_inputs"
    if references and inputs.ListFields():
        raise invalid(field, "cannot be combined with mm_inputs")
    for item in references or [inputs]:
        if item.modality not in (common.MODALITY_UNSPECIFIED, common.IMAGE):
            raise invalid(f"{field}.modality", "the loaded model has no audio or video input")
    if message.text:
        raise invalid(field, "needs the prompt as token ids, not as text")
    if references:
        return ImageInput(field=field, urls=[item.url for item in references], like_vllm=True)
    return _preprocessed(inputs)


def _preprocessed(inputs: pb.MultimodalInputs) -> ImageInput:
    if inputs.encoder_input_key not in ("", _MAIN_TENSOR):
        problem = f"only {_MAIN_TENSOR} is served, got {quote(inputs.encoder_input_key)}"
        raise invalid("mm_inputs.encoder_input_key", problem)
    field, tensors = f"mm_inputs.{_MAIN_TENSOR}", inputs.model_specific_tensors.items()
    return ImageInput(
        field=field,
        pixel_values=_tensor(field, inputs.pixel_values),
        tensors={name: _tensor(_TENSORS, each) for name, each in tensors},
        tensors_field=_TENSORS,
        placeholders=[(each.offset, each.length) for each in inputs.mm_placeholders],
        placeholders_field="mm_inputs.mm_placeholders",
        token_id=inputs.im_token_id if inputs.HasField("im_token_id") else None,
    )


def _tensor(field: str, message: pb.TensorData) -> TensorInput:
    if (payload := message.WhichOneof("payload")) != "inline":
        raise invalid(f"{field}.{payload or 'inline'}", "a tensor must be sent inline")
    return TensorInput(field, message.inline, message.shape, message.dtype)
