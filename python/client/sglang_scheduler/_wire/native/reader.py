"""The part of reading a stream that is the same for both native services."""

from collections.abc import Iterable, Sequence
from typing import Any

from grpc import StatusCode

from sglang_scheduler._input.request import Request
from sglang_scheduler._wire.codec import TokenText
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler._wire.reading import BaseReader
from sglang_scheduler.errors import ServerError
from sglang_scheduler.types import Prompt


class NativeReader(BaseReader):
    """Reads the one sample of a call, whose prompt the server may have tokenized."""

    def __init__(
        self, dialect: Dialect, request: Request, prompt: Prompt, token_text: TokenText
    ) -> None:
        super().__init__(dialect, request, token_text)
        self._prompt_ids = () if isinstance(prompt, str) else prompt
        self._token_count = 0

    def _check_scoring_start(self, prompt_tokens: int) -> None:
        """A text's length is known only once the server has told it."""
        if self._request.prompt_logprobs_from >= prompt_tokens > 0:
            fault = f"prompt_logprobs_from must be below the prompt's length, {prompt_tokens}"
            raise ServerError(StatusCode.INVALID_ARGUMENT, fault)


def servers_text_will_do(request: Request) -> bool:
    """Neither server puts spaces between special tokens, or can keep only a reasoning's markers."""
    needs_spaces = request.spaces_between_special_tokens and not request.skip_special_tokens
    return isinstance(request.prompt, str) and not (needs_spaces or request.require_reasoning)


def versions_of(spans: Iterable[Any]) -> Sequence[str]:
    return [span.version for span in spans]
