"""A request's media as the worker's image input."""

from sglang_scheduler.proto.vllm_native import vllm_native_pb2 as pb

from ...worker import checks, limits
from ...worker.errors import invalid
from ...worker.generation.params import ImageInput


def decode_media(message: pb.GenerateRequest) -> ImageInput | None:
    if not message.media:
        return None
    if message.HasField("text"):
        raise invalid("media", "needs the prompt as token ids, not as text")
    checks.count("media", len(message.media), limits.IMAGES)
    files, urls = [], []
    for index, item in enumerate(message.media):
        field, source = f"media[{index}]", item.WhichOneof("source")
        if item.modality != pb.MODALITY_IMAGE:
            raise invalid(f"{field}.modality", "must be MODALITY_IMAGE")
        if source is None or source == "features":
            raise invalid(f"{field}.{source or 'source'}", "send a url, a data_uri or raw_bytes")
        if source == "raw_bytes":
            files.append(item.raw_bytes)
        else:
            urls.append(item.url or item.data_uri)
    if files and urls:
        raise invalid("media", "cannot mix raw_bytes with URLs")
    return ImageInput(field="media", files=files, urls=urls, like_vllm=True)
