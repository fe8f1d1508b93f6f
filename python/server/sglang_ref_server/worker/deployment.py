"""Everything that codecs need to know about one running engine."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sglang_scheduler.text import Tokenizer

from ..backend import Capabilities
from ..checkpoint.metadata import ModelMetadata
from ..config import ServerConfig
from ..engine.runner import Capacity
from ..grammar import Compiler
from .control.adapters import Adapters
from .generation.processors import LogitProcessor


@dataclass(frozen=True, slots=True, kw_only=True)
class Deployment:
    config: ServerConfig
    metadata: ModelMetadata
    capabilities: Capabilities
    capacity: Capacity
    context_length: int
    tokenizer_folder: Path | None
    # A hub name or an absolute folder: something that a client can load.
    tokenizer_path: str
    backend: Mapping[str, str]  # What the runner chose: device, dtype, ops.
    tokenizer: Tokenizer | None  # Under --skip-tokenizer-init, requests may not use it.
    kv_layout: str  # Equal on two workers that could use each other's KV, given equal weights.
    grammars: Compiler | None
    adapters: Adapters
    processors: Mapping[str, LogitProcessor]
    allowed_paths: tuple[Path, ...]
    started_at: float = field(default_factory=time.time)

    @property
    def served_model_name(self) -> str:
        return self.config.served_model_name or self.config.model_path

    @property
    def max_length(self) -> int:
        """The most tokens of prompt plus output."""
        return min(self.context_length, self.capacity.tokens)

    @property
    def max_prompt_length(self) -> int:
        return self.max_length - self.capabilities.generates
