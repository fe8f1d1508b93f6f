"""The facts about one worker that are fixed when it starts."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_scheduler.text import Tokenizer

from ..backend import Capabilities
from ..checkpoint.metadata import ModelMetadata
from ..config import ServerConfig
from ..engine.runner import Capacity
from ..grammar.compiler import Compiler
from .executors import Executors
from .tokenizing import TextEncoder

# A processor takes a row of logits, the sample's output so far, and the request's arguments.
LogitProcessor = Callable[[Any, Sequence[int], Mapping[str, Any]], Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Deployment:
    """The model, the flags and the tools that a worker was built with. Any thread may read it."""

    config: ServerConfig
    metadata: ModelMetadata
    capabilities: Capabilities
    capacity: Capacity
    context_length: int
    tokenizer_folder: Path | None
    # This is a hub name or an absolute folder, so that a client can load it.
    tokenizer_path: str
    backend: Mapping[str, str]  # The runner chose these: device, dtype and ops.
    tokenizer: Tokenizer | None  # Under --skip-tokenizer-init, requests may not use it.
    encode_text: TextEncoder | None  # Text from callers goes through this.
    kv_layout: str  # Two workers with equal layouts and weights can use each other's KV.
    kv_origin: bytes  # For the cache on disk, this digests the settings and the kernels.
    grammars: Compiler | None
    processors: Mapping[str, LogitProcessor]
    allowed_paths: tuple[Path, ...]
    executors: Executors
    started_at: float = field(default_factory=time.time)

    @property
    def chunked_prefill_size(self) -> int:
        return self.config.chunked_prefill_size or self.capacity.prefill_tokens

    @property
    def served_model_name(self) -> str:
        return self.config.served_model_name or self.config.model_name

    @property
    def max_length(self) -> int:
        """The most tokens of prompt plus output."""
        return min(self.context_length, self.capacity.tokens)

    @property
    def max_prompt_length(self) -> int:
        return self.max_length - self.capabilities.generates
