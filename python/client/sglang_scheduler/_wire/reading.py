"""The part of reading a Generate stream that is the same for every service."""

import abc
from collections.abc import Sequence
from typing import TypeVar

from sglang_scheduler._input.request import Request
from sglang_scheduler._output.update import Update
from sglang_scheduler._wire.codec import TokenText
from sglang_scheduler._wire.dialects import Dialect
from sglang_scheduler.errors import ProtocolError, UnsupportedError

_T = TypeVar("_T")


class BaseReader(abc.ABC):
    """Turns the messages of one call into updates. The stream's reader owns it.

    It reports each thing once, and raises if the server leaves out something that was asked for.
    """

    def __init__(self, dialect: Dialect, request: Request, token_text: TokenText) -> None:
        self._protocol = dialect.name
        self._token_text = token_text
        self._request = request
        self._prompt_logprobs_due = request.prompt_logprobs
        # The codec asked for one token, where it could not ask for none.
        self._drops_output = request.max_new_tokens == 0 and not dialect.can_only_prefill

    @abc.abstractmethod
    def read(self, data: bytes) -> Update | None:
        """Return None for a kind of message that is newer than our schema."""

    def _best(self, row: dict[int, float]) -> dict[int, float]:
        best_first = sorted(row.items(), key=lambda item: -item[1])
        return dict(best_first[: self._request.top_logprobs])

    def _last(self, count: int, entries: Sequence[_T], option: str) -> Sequence[_T]:
        if len(entries) >= count:
            return entries[len(entries) - count :]
        if not entries:
            raise self._ignored(option)
        raise ProtocolError(f"the server sent {option} for {len(entries)} of {count} tokens")

    def _ignored(self, option: str) -> UnsupportedError:
        return UnsupportedError(f"the server (protocol {self._protocol}) sent nothing for {option}")
