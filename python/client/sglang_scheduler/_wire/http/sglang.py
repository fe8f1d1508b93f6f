"""The calls of SGLang's HTTP API."""

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire.codec import Codec, TokenText
from sglang_scheduler._wire.rpc import StreamRpc
from sglang_scheduler.types import Prompt


class HttpCodec(Codec):
    def generate(
        self, request: Request, prompt: Prompt, token_text: TokenText
    ) -> StreamRpc[Update]:
        raise self.lacks("generate")
