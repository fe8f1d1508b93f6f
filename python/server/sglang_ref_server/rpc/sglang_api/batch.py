"""A GenerateRequest as a list of prompts, each with its own values."""

import uuid
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from sglang_scheduler.proto.sglang_api_v1 import sglang_api_v1_pb2 as pb

from ...worker import checks, limits
from ...worker.context import Prompt
from ...worker.errors import CallError, invalid

# Each of these fields has one value for all prompts, or a list with a value for each.
_PER_PROMPT = (
    *("rid", "sampling_params", "lora_path", "custom_logit_processor", "extra_key", "cache_salt"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "token_ids_logprob"),
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "decode_tp_size"),
)


class Malformed(CallError):
    """The engine answers this fault with a status, where it reports most inside the stream."""


def is_batch(message: pb.GenerateRequest) -> bool:
    return message.text.HasField("many") or message.input_ids.HasField("many")


def value_of(wrapper: Any, index: int, default: Any = None) -> Any:
    """Return one prompt's value from a field that has the arms `one` and `many`."""
    if (arm := wrapper.WhichOneof("value")) is None:
        return default
    if arm == "one":
        return wrapper.one
    return wrapper.many.items[index] if index < len(wrapper.many.items) else default


def prompt_of(index: int, message: pb.GenerateRequest) -> Prompt:
    ids = value_of(message.input_ids, index, pb.TokenIds()).ids
    return Prompt(ids, value_of(message.text, index, ""))


def image_items(message: pb.GenerateRequest, index: int) -> list[pb.MediaItem]:
    """A flat list holds the images of a single prompt, or one image for each of a batch's."""
    images = message.image_data
    if images.HasField("item"):
        return [images.item]
    slots: Sequence[pb.OptionalMediaItem] = images.many.items
    if images.HasField("nested"):
        slots = images.nested.items[index].items.items
    elif is_batch(message):
        slots = slots[index : index + 1]
    checks.count("image_data", len(slots), limits.IMAGES)
    return [slot.item for slot in slots if slot.HasField("item")]


def request_ids(message: pb.GenerateRequest, *, keeps_empty: bool) -> list[str]:
    """Check the request's shape, and return an id for each of its prompts."""
    try:
        count = _count_prompts(message)
        _check_lists(message, count)
    except CallError as error:
        raise Malformed(error.kind, error.message) from None
    given = list(message.rid.many.items) or [message.rid.one] * count
    keeps_empty = keeps_empty and message.rid.WhichOneof("value") is not None
    if is_batch(message) and message.rid.HasField("one") and (message.rid.one or keeps_empty):
        given = [f"{message.rid.one}_{index}" for index in range(count)]
    ids = given if keeps_empty else [each or uuid.uuid4().hex for each in given]
    if len(set(ids)) < count:
        raise invalid("rid", "two prompts of the batch have the same id", Malformed)
    return ids


def _count_prompts(message: pb.GenerateRequest) -> int:
    given = [name for name in ("text", "input_ids") if getattr(message, name).WhichOneof("value")]
    if len(given) != 1:
        raise invalid("text, input_ids", "exactly one of them must hold the prompt")
    count = len(getattr(message, given[0]).many.items) if is_batch(message) else 1
    if not count:
        raise invalid(given[0], "the batch is empty")
    checks.count(given[0], count, limits.SAMPLES, "prompts")
    needs_ids = (
        given == ["input_ids"] and not message.session_params
    )  # A turn's refusal is an item.
    if needs_ids and not all(prompt_of(i, message).ids for i in range(count)):
        raise invalid("input_ids", "the prompt is empty")
    return count


def _check_lists(message: pb.GenerateRequest, count: int) -> None:
    for name in _PER_PROMPT:
        if (wrapper := getattr(message, name)).HasField("many"):
            _check_length(name, len(wrapper.many.items), count)
        else:
            _check_shared(name, wrapper, count)
    if message.rid.HasField("many") and not is_batch(message):
        raise invalid("rid", "is a list, but the prompt is not")
    images = message.image_data
    if images.HasField("nested"):
        _check_length("image_data", len(images.nested.items), count)
    elif images.HasField("many") and is_batch(message):
        _check_length("image_data", len(images.many.items), count)
    else:
        _check_shared("image_data", images, count)


def _check_length(name: str, length: int, count: int) -> None:
    if length != count:
        raise invalid(name, f"has {length} entries for {count} prompts")


def _check_shared(name: str, value: Message, count: int) -> None:
    """Each prompt gets a copy, so a small message could otherwise fill the memory."""
    if count > 1:
        size, unit = value.ByteSize() * count, f"bytes in its {count} copies"
        checks.count(name, size, limits.FIELD_BYTES, unit)
