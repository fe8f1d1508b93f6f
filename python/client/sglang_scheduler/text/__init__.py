"""Between text and token ids: tokenizers, incremental decoding and stop strings."""

# The private modules here are also the text pipeline that the clients and the server share:
# `_tools` and `_chat` make a prompt of messages, `_detokenizer` makes text of tokens, and
# `_replies` finds the reasoning and tool calls in it. They take plain values, and know no protocol.

from sglang_scheduler.text._decoding import IncrementalDecoder
from sglang_scheduler.text._stops import StopMatcher
from sglang_scheduler.text._tokenizer import Tokenizer

__all__ = ["IncrementalDecoder", "StopMatcher", "Tokenizer"]
