"""What a `sglang-ref-server` worker received, and what became of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

Outcome: TypeAlias = Literal[
    "running", "stalled", "finished", "aborted", "cancelled", "deadline", "fault", "error"
]
CallState: TypeAlias = Literal["ended", "arrived", "stalled"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One Generate or Embed call, as it stood when the journal was read."""

    number: int
    """Its place in the order of arrival, from 1."""
    rpc: str
    request_id: str
    prompt: str
    """The prompt's text, with special tokens. It is empty if the server cannot decode it."""
    prompt_ids: tuple[int, ...] = field(repr=False)
    """The ids are empty if the prompt was sent as text."""
    request: Mapping[str, Any] = field(repr=False)
    """The message in protobuf's JSON form. Like the prompt, it is empty if too large to keep."""
    metadata: Mapping[str, str] = field(repr=False)
    """The text headers, apart from `authorization`."""
    outcome: Outcome
    message: str
    """The text of the status or error, if there was one."""
    rule: int | None
    """The place in the script of the rule that took it, from 0."""
    output_tokens: int

    def __str__(self) -> str:
        rule = "" if self.rule is None else f" (rule {self.rule})"
        message = f": {self.message:.200}" if self.message else ""
        return (
            f"{self.number}. {self.rpc} {self.request_id!r:.60}, prompt {self.prompt!r:.60}, "
            f"{self.output_tokens} tokens out, {self.outcome}{rule}{message}"
        )
