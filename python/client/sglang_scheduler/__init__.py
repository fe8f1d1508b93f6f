"""Clients for SGLang's scheduler gRPC protocol.

Tokenizers are in `sglang_scheduler.text`, and the raw stubs in `sglang_scheduler.proto`.
"""

from sglang_scheduler._aio import AsyncSchedulerClient, AsyncStream
from sglang_scheduler._client import SchedulerClient, Stream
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
