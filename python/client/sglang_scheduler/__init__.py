"""Clients for SGLang's scheduler gRPC protocol.

Tokenizers are in `text`, reshaping in `logprobs`, what servers report in `info`, the types of
a training loop in `training`, and the raw stubs in `proto`.
"""

import importlib
from typing import TYPE_CHECKING

from sglang_scheduler.errors import (
    ContextLengthError,
    IncompleteStreamError,
    JournalTimeoutError,
    ProtocolError,
    SchedulerError,
    ServerError,
    TokenizerError,
    UnsupportedError,
)
from sglang_scheduler.info import Health, ModelInfo, ServerInfo
from sglang_scheduler.journal import Call
from sglang_scheduler.options import ChatOptions, GenerateOptions, Tls, TurnOptions
from sglang_scheduler.script import Rule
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
    from sglang_scheduler._api.admin import AdminClient, Journal
    from sglang_scheduler._api.aio import AsyncSchedulerClient
    from sglang_scheduler._api.aio_admin import AsyncAdminClient, AsyncJournal
    from sglang_scheduler._api.sessions import AsyncSession, AsyncSessions, Session, Sessions
    from sglang_scheduler._api.sync import SchedulerClient
    from sglang_scheduler._io.aio_stream import AsyncStream
    from sglang_scheduler._io.sync import Stream
else:
    _MODULES = {
        **dict.fromkeys(("SchedulerClient", "Stream"), "_api.sync"),
        **dict.fromkeys(("AsyncSchedulerClient", "AsyncStream"), "_api.aio"),
        **dict.fromkeys(("AdminClient", "Journal"), "_api.admin"),
        **dict.fromkeys(("AsyncAdminClient", "AsyncJournal"), "_api.aio_admin"),
        **dict.fromkeys(("Session", "Sessions", "AsyncSession", "AsyncSessions"), "_api.sessions"),
    }

    def __getattr__(name: str) -> type:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "AdminClient",
    "AsyncAdminClient",
    "AsyncJournal",
    "AsyncSchedulerClient",
    "AsyncSession",
    "AsyncSessions",
    "AsyncStream",
    "Call",
    "ChatOptions",
    "Classification",
    "Completion",
    "ContextLengthError",
    "Delta",
    "GenerateOptions",
    "GenerateResult",
    "Health",
    "IncompleteStreamError",
    "Journal",
    "JournalTimeoutError",
    "ModelInfo",
    "PromptLogprob",
    "ProtocolError",
    "Ranked",
    "Rule",
    "SchedulerClient",
    "SchedulerError",
    "Score",
    "ServerError",
    "ServerInfo",
    "Session",
    "Sessions",
    "Stream",
    "Tls",
    "TokenLogprob",
    "TokenizerError",
    "ToolCall",
    "TurnOptions",
    "UnsupportedError",
    "Usage",
]
