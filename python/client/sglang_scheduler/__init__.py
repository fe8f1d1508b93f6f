"""Clients for SGLang's scheduler gRPC protocol.

Tokenizers are in `sglang_scheduler.text`, and the raw stubs in `sglang_scheduler.proto`.
"""

import importlib
from typing import TYPE_CHECKING

from sglang_scheduler.errors import (
    ContextLengthError,
    IncompleteStreamError,
    ProtocolError,
    SchedulerError,
    ServerError,
    TokenizerError,
    UnsupportedError,
)
from sglang_scheduler.types import (
    Completion,
    Delta,
    GenerateOptions,
    GenerateResult,
    Health,
    ModelInfo,
    PromptLogprob,
    TokenLogprob,
    Usage,
)

# The clients load on first use, so that `text`, `types` and `errors` need no gRPC or protobuf.
if TYPE_CHECKING:
    from sglang_scheduler._aio import AsyncSchedulerClient, AsyncStream
    from sglang_scheduler._client import SchedulerClient, Stream
else:

    def __getattr__(name: str) -> type:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "_aio" if name.startswith("Async") else "_client"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AsyncSchedulerClient",
    "AsyncStream",
    "Completion",
    "ContextLengthError",
    "Delta",
    "GenerateOptions",
    "GenerateResult",
    "Health",
    "IncompleteStreamError",
    "ModelInfo",
    "PromptLogprob",
    "ProtocolError",
    "SchedulerClient",
    "SchedulerError",
    "ServerError",
    "Stream",
    "TokenLogprob",
    "TokenizerError",
    "UnsupportedError",
    "Usage",
]
