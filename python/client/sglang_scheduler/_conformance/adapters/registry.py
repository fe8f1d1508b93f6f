"""The adapter of each protocol, by the name that `--protocol` takes."""

from sglang_scheduler._conformance.adapters import sglang, vllm
from sglang_scheduler._conformance.adapters.interface import Adapter

_CLASSES: tuple[type[Adapter], ...] = (
    sglang.SupersetAdapter,
    sglang.SmgReleaseAdapter,
    sglang.Release056Adapter,
    sglang.Release053rc2Adapter,
    vllm.VllmAdapter,
)
ADAPTERS = {each.dialect.name: each for each in _CLASSES}
