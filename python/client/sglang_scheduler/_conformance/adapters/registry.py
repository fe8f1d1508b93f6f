"""The adapter of each protocol, by the name that `--protocol` takes."""

from sglang_scheduler._conformance.adapters import (
    sglang,
    sglang_api_v1,
    sglang_http,
    sglang_rc0,
    vllm,
    vllm_native,
)
from sglang_scheduler._conformance.adapters.interface import Adapter

_CLASSES: tuple[type[Adapter], ...] = (
    sglang.SupersetAdapter,
    sglang.SmgReleaseAdapter,
    sglang.Release056Adapter,
    sglang.Release053rc2Adapter,
    sglang_rc0.Release053rc0Adapter,
    sglang_api_v1.ApiV1Adapter,
    sglang_http.HttpAdapter,
    vllm.VllmAdapter,
    vllm_native.VllmNativeAdapter,
)
ADAPTERS = {each.dialect.name: each for each in _CLASSES}
