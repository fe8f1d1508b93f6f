"""The part of reading a stream that is the same for both native services."""

from collections.abc import Iterable, Sequence
from typing import Any

from grpc import StatusCode

from sglang_scheduler._wire.reading import BaseReader
from sglang_scheduler.errors import ServerError


class NativeReader(BaseReader):
    """Reads the one sample of a call, whose prompt the server may have tokenized."""

    def _check_scoring_start(self, prompt_tokens: int) -> None:
        """A text's length is known only once the server has told it."""
        if self._request.prompt_logprobs_from >= prompt_tokens > 0:
            fault = f"prompt_logprobs_from must be below the prompt's length, {prompt_tokens}"
            raise ServerError(StatusCode.INVALID_ARGUMENT, fault)


def versions_of(spans: Iterable[Any]) -> Sequence[str]:
    return [span.version for span in spans]
