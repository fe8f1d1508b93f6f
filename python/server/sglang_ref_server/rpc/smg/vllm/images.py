"""A request's tensors or media references, as the step that encodes its images."""

from sglang_scheduler.proto.vllm import common_pb2 as common
from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....backend import Images, RawTensor
from ....worker.deployment import Deployment
from ....worker.errors import invalid, quote
from ....worker.generation import images, media
from ....worker.generation.pending import Step

_MAIN_TENSOR = "pixel_values"


def decode_images(message: pb.GenerateRequest, deployment: Deployment) -> Step | None:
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
    preprocessed = None if references else _preprocessed(inputs, len(message.tokenized.input_ids))
    images.check_model(field, deployment)
    if message.text:
        raise invalid(field, "needs the prompt as token ids, not as text")
    if message.sampling_params.HasField("truncate_prompt_tokens"):
        raise invalid(field, "cannot be combined with truncate_prompt_tokens")
    if preprocessed:
        return images.step(f"{field}.{_MAIN_TENSOR}", preprocessed, (), deployment)
    return images.step(field, Images(), [item.url for item in references], deployment)


def _preprocessed(inputs: pb.MultimodalInputs, prompt_length: int) -> Images:
    if inputs.encoder_input_key not in ("", _MAIN_TENSOR):
        problem = f"only {_MAIN_TENSOR} is served, got {quote(inputs.encoder_input_key)}"
        raise invalid("mm_inputs.encoder_input_key", problem)
    tensors = inputs.model_specific_tensors.items()
    places = [(each.offset, each.length) for each in inputs.mm_placeholders]
    return Images(
        pixel_values=_tensor(_MAIN_TENSOR, inputs.pixel_values),
        tensors={name: _tensor("model_specific_tensors", each) for name, each in tensors},
        token_id=inputs.im_token_id if inputs.HasField("im_token_id") else None,
        placeholders=images.placeholders(places, prompt_length),
    )


def _tensor(name: str, message: pb.TensorData) -> RawTensor:
    field, payload = f"mm_inputs.{name}", message.WhichOneof("payload")
    if payload != "inline":
        raise invalid(f"{field}.{payload or 'inline'}", "a tensor must be sent inline")
    return media.raw_tensor(field, message.inline, message.shape, message.dtype)
