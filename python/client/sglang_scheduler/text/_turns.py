"""What transformers does to messages around a template: it copies reasoning, and cuts prefills."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Messages = Sequence[Mapping[str, Any]]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# This follows the text to continue. Its space is lost if the template trims that text.
_END = "Zq7continue "


def with_reasoning(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a message with its reasoning under each key that templates read."""
    given = [message[key] for key in _REASONING_KEYS if message.get(key) is not None]
    return {"thinking": given[0], **message, "reasoning_content": given[0]} if given else message


def render_open(render: Callable[[Messages], str], messages: Messages, field: str) -> str:
    """Return the rendered messages up to the end of the last one's `field`."""
    last = dict(messages[-1]) if messages else {}
    text = value = last.get(field)
    if isinstance(value, str):
        copies = [key for key in _REASONING_KEYS if last.get(key) == value]
        last |= dict.fromkeys(copies if field in _REASONING_KEYS else [field], value + _END)
    elif isinstance(value, Sequence) and (
        places := [i for i, p in enumerate(value) if "text" in p]
    ):
        last[field] = parts = list(value)
        text = parts[places[-1]]["text"]
        parts[places[-1]] = {**parts[places[-1]], "text": text + _END}
    if not isinstance(text, str):
        raise ValueError(f"continue_final_message: the last message has no text in {field!r}")
    prompt, found, rest = render([*messages[:-1], last]).rpartition(_END.strip())
    if not found or text.strip() not in prompt:
        raise ValueError(
            f"continue_final_message: the chat template drops or changes the last message's {field}"
        )
    return prompt if rest.startswith(" ") else prompt.rstrip()
