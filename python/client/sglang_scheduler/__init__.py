"""Clients for SGLang's scheduler gRPC protocol.

Tokenizers are in `text`, reshaping in `logprobs`, what servers report in `info`, and the raw stubs
in `proto`.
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
from sglang_scheduler.info import Health, ModelInfo, ServerInfo
from sglang_scheduler.options import ChatOptions, GenerateOptions, Tls
from sglang_scheduler.types import (
    Classification,
    Completion,
    Delta,
    GenerateResult,
    PromptLogprob,
    Ranked,
    Score,
    TokenLogprob,
    ToolCall,
    Usage,
)

# The clients load on first use, so that `text`, `types` and `errors` need no gRPC or protobuf.
if TYPE_CHECKING:
    from sglang_scheduler._aio import AsyncSchedulerClient
    from sglang_scheduler._aio_connection import AsyncStream
    from sglang_scheduler._client import SchedulerClient
    from sglang_scheduler._connection import Stream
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
    "ChatOptions",
    "Classification",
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
    "Ranked",
    "SchedulerClient",
    "SchedulerError",
    "Score",
    "ServerError",
    "ServerInfo",
    "Stream",
    "Tls",
    "TokenLogprob",
    "TokenizerError",
    "ToolCall",
    "UnsupportedError",
    "Usage",
]
