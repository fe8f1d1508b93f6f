"""Where each protocol's messages keep a request's id.

The places are paths of field numbers. They are the same in every revision of a service, and a
message that is changed through them keeps all of its other bytes.
"""

from collections.abc import Callable, Iterable

from sglang_scheduler._recording.fields import replaced
from sglang_scheduler._wire.dialects import (
    SGLANG_NATIVE_SERVICE,
    SGLANG_SERVICE,
    VLLM_CONTROL_SERVICE,
    VLLM_NATIVE_SERVICE,
    VLLM_SERVICE,
)

_Path = tuple[int, ...]
_FIRST_FIELD: list[_Path] = [(1,)]
IN_REQUESTS: dict[str, list[_Path]] = {
    **{
        f"/{service}/{name}": _FIRST_FIELD
        for service in (SGLANG_SERVICE, VLLM_SERVICE)
        for name in ("Generate", "Embed", "Abort")
    },
    f"/{SGLANG_NATIVE_SERVICE}/Generate": [(1, 1), (1, 2, 1)],  # rid.one, rid.many.items
    f"/{SGLANG_NATIVE_SERVICE}/Abort": _FIRST_FIELD,
    f"/{SGLANG_NATIVE_SERVICE}/OpenAiScore": [(14,)],
    f"/{VLLM_NATIVE_SERVICE}/Generate": _FIRST_FIELD,
    f"/{VLLM_NATIVE_SERVICE}/GenerateStream": _FIRST_FIELD,
    f"/{VLLM_CONTROL_SERVICE}/Abort": _FIRST_FIELD,
}
IN_REPLIES: dict[str, list[_Path]] = {
    f"/{SGLANG_SERVICE}/Generate": _FIRST_FIELD,
    f"/{SGLANG_SERVICE}/Embed": _FIRST_FIELD,
    f"/{SGLANG_NATIVE_SERVICE}/Generate": [(1, 2, 1)],  # frame.meta_info.id
}


def request_ids(method: str, request: bytes) -> list[str]:
    """Return the ids that a request names. A batch and vLLM's Abort may have several."""
    found: list[str] = []

    def note(request_id: str) -> str:
        found.append(request_id)
        return request_id

    renamed_request(method, request, note)
    return found


def renamed_request(method: str, request: bytes, rename: Callable[[str], str]) -> bytes:
    """Pass each id that is present through `rename`."""
    return _renamed(IN_REQUESTS.get(method, ()), request, rename)


def renamed_reply(method: str, reply: bytes, rename: Callable[[str], str]) -> bytes:
    """Pass each id that is present through `rename`."""
    return _renamed(IN_REPLIES.get(method, ()), reply, rename)


def _renamed(paths: Iterable[_Path], data: bytes, rename: Callable[[str], str]) -> bytes:
    def change(value: bytes) -> bytes:
        return rename(value.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    for path in paths:
        data = replaced(data, path, change)
    return data
