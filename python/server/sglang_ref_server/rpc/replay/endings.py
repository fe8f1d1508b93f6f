"""Tells whether a call that has no status of the server's was answered in full."""

from typing import Any

from google.protobuf.message import DecodeError

from sglang_scheduler._recording import schemas
from sglang_scheduler._recording.call import Call

from .request import Request, batch_size

GENERATING = ("Generate", "GenerateStream")
SUBSCRIPTIONS = ("SubscribeKvEvents", "Watch")
_OTHER_STREAMS = ("GetTokenizer", "GetWeight")


def is_finished(call: Call, request: Request, protocol: str) -> bool:
    """Many callers cancel a stream once they have its last message, and never see its status."""
    if call.status is not None and not call.abandoned:
        return True
    if request.name not in GENERATING:
        return bool(call.replies) and request.name not in (*SUBSCRIPTIONS, *_OTHER_STREAMS)
    if not (request.kind and (types := schemas.message_types(call.method, protocol))):
        return False
    try:
        ended = sum(_ends_a_sample(types[1].FromString(data)) for data in call.replies)
    except DecodeError:
        return False
    return ended >= _samples(request.kind.FromString(request.messages[0]))


def _samples(request: Any) -> int:
    params = getattr(request, "sampling_params", None)
    return batch_size(request) or getattr(params, "n", 0) or 1


def _ends_a_sample(reply: Any) -> bool:
    if hasattr(reply, "outputs"):  # vllm-native
        return bool(reply.outputs.HasField("finish_info"))
    if hasattr(reply, "frame"):  # sglang-api-v1
        return bool(reply.HasField("error") or reply.frame.meta_info.HasField("finish_reason"))
    return reply.WhichOneof("response") in ("complete", "error")
