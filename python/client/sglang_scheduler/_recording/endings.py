"""Tells whether a call that has no status of the server's was answered in full."""

from typing import Any

from google.protobuf.message import DecodeError

from sglang_scheduler._recording import schemas
from sglang_scheduler._recording.call import Call

GENERATING = ("Generate", "GenerateStream")
SUBSCRIPTIONS = ("SubscribeKvEvents", "Watch")
_OTHER_STREAMS = ("GetTokenizer", "GetWeight")


def is_finished(call: Call, protocol: str) -> bool:
    """Many callers cancel a stream once they have its last message, and never see its status."""
    if call.status is not None and not call.abandoned:
        return True
    if (name := schemas.split(call.method)[1]) not in GENERATING:
        return bool(call.replies) and name not in (*SUBSCRIPTIONS, *_OTHER_STREAMS)
    if not (call.requests and (types := schemas.message_types(call.method, protocol))):
        return False
    try:
        ended = sum(_ends_a_sample(types[1].FromString(data)) for data in call.replies)
        return ended >= _samples(types[0].FromString(call.requests[0]))
    except (DecodeError, UnicodeDecodeError):
        return False


def batch_size(message: Any) -> int:
    """Count the prompts of a batch, which only sglang.api.v1 has. A single prompt is no batch."""
    if not hasattr(getattr(message, "input_ids", None), "many"):
        return 0
    return len(message.input_ids.many.items) or len(message.text.many.items)


def _samples(request: Any) -> int:
    params = getattr(request, "sampling_params", None)
    return batch_size(request) or getattr(params, "n", 0) or 1


def _ends_a_sample(reply: Any) -> bool:
    if hasattr(reply, "outputs"):  # vllm-native
        return bool(reply.outputs.HasField("finish_info"))
    if hasattr(reply, "frame"):  # sglang-api-v1
        return bool(reply.HasField("error") or reply.frame.meta_info.HasField("finish_reason"))
    return reply.WhichOneof("response") in ("complete", "error")
