"""The server's extensions, and a logit processor's arguments."""

from typing import Any

from google.protobuf import struct_pb2

from ....worker import checks, limits
from ....worker.errors import invalid, quote

KEYS = ("sampling_seed", "priority", "cache_salt")
EXPERTS_KEY = "routed_experts_start_len"  # Only a server that keeps the experts offers it.

_FIELD = "sampling_params.custom_params"


class CustomParams:
    """Reads a request's `custom_params`, in which a null counts as absent."""

    def __init__(self, params: struct_pb2.Struct) -> None:
        self._params = params

    def integer(self, key: str, low: int, high: int) -> int | None:
        value = self._get(key, "number_value")
        return None if value is None else checks.integer(f"{_FIELD}.{key}", value, low, high)

    def cache_salt(self) -> str:
        salt: str = self._get("cache_salt", "string_value") or ""
        return salt

    def arguments(self, *, has_processor: bool) -> dict[str, Any]:
        """Return every key for a logit processor. Without one, only our own keys may be there."""
        if not has_processor:
            if unknown := set(self._params.fields).difference(KEYS, [EXPERTS_KEY]):
                problem = f"{quote(min(unknown))} is not one of {', '.join(KEYS)}"
                raise invalid(_FIELD, f"{problem}, and no custom_logit_processor is named")
            return {}
        checks.count(_FIELD, self._params.ByteSize(), limits.CUSTOM_PARAMS_BYTES, "bytes")
        arguments: dict[str, Any] = _plain(self._params)
        return arguments

    def _get(self, key: str, wanted: str) -> Any:
        fields = self._params.fields
        kind = fields[key].WhichOneof("kind") if key in fields else None
        if kind not in (None, "null_value", wanted):
            raise invalid(f"{_FIELD}.{key}", f"must be a {wanted.partition('_')[0]}, got a {kind}")
        return getattr(fields[key], wanted) if kind == wanted else None


def _plain(value: Any, depth: int = 1) -> Any:
    """Convert as json would. Struct has only doubles, but token ids must be usable as indices."""
    if isinstance(value, struct_pb2.Value):
        kind = value.WhichOneof("kind")
        return None if kind in (None, "null_value") else _plain(getattr(value, str(kind)), depth)
    if isinstance(value, struct_pb2.Struct | struct_pb2.ListValue):
        checks.count(_FIELD, depth, limits.CUSTOM_PARAMS_DEPTH, "or more levels")
    if isinstance(value, struct_pb2.Struct):
        return {key: _plain(each, depth + 1) for key, each in value.fields.items()}
    if isinstance(value, struct_pb2.ListValue):
        return [_plain(each, depth + 1) for each in value.values]
    return int(value) if isinstance(value, float) and value.is_integer() else value
