"""What a native service says about itself, in the client's types. It says less than smg's."""

from typing import Any

from google.protobuf.message import Message

from sglang_scheduler import info
from sglang_scheduler._wire.dialects import Dialect


def model(**told: Any) -> info.ModelInfo:
    """Return the model's description, with nothing in each field that was not told."""
    unknown: dict[str, Any] = {"architectures": [], "labels": {}, "default_sampling": {}}
    unknown |= {"model_type": "", "weight_version": "", "num_labels": 0}
    unknown |= dict.fromkeys(
        ("supports_vision", "vocab_size", "eos_token_ids", "bos_token_id", "pad_token_id")
    )
    return info.ModelInfo(**unknown | told)


def server(engine: str, version: str, pool_tokens: int, told: dict[str, Any]) -> info.ServerInfo:
    """Neither service reports its state, so those fields are zero."""
    return info.ServerInfo(
        server_args=told,
        scheduler_info={},
        active_requests=0,
        is_paused=False,
        last_receive_timestamp=0.0,
        uptime_seconds=0.0,
        sglang_version=version,
        server_type=engine,
        max_total_num_tokens=pool_tokens,
    )


def settings(message: Message) -> dict[str, Any]:
    """Return every field as plain values. Protobuf's JSON would make text of the wide integers."""
    return {name: _plain(getattr(message, name)) for name in message.DESCRIPTOR.fields_by_name}


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        return settings(value)
    if isinstance(value, str | bool | int | float):
        return value
    return list(map(_plain, value))


def adapter_name(dialect: Dialect, lora_id: str, name: str | None) -> str:
    """A request names its adapter, so the name must be what the caller will give as `lora_id`."""
    if name and name != lora_id:
        raise dialect.refusal("a name that differs from lora_id: it knows adapters by name alone")
    return lora_id
