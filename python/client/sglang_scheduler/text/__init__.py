"""Between text and token ids: tokenizers, incremental decoding and stop strings."""

from sglang_scheduler.text._decoding import IncrementalDecoder
from sglang_scheduler.text._stops import StopMatcher
from sglang_scheduler.text._tokenizer import Tokenizer

__all__ = ["IncrementalDecoder", "StopMatcher", "Tokenizer"]
