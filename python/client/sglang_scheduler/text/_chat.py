"""Makes a prompt of OpenAI-shaped messages, with the model's own template."""

import contextlib
import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from sglang_scheduler.errors import TokenizerError, UnsupportedError
from sglang_scheduler.text._forcing.constraint import Thinking, structural_tag, text_or_calls
from sglang_scheduler.text._replies.choice import Choice, Reading, choose, spelling
from sglang_scheduler.text._replies.probe import Render
from sglang_scheduler.text._replies.table import default_entry
from sglang_scheduler.text._replies.writing import Writer, writer_for
from sglang_scheduler.text._tokenizer import Tokenizer
from sglang_scheduler.text._tools import Tools
from sglang_scheduler.text._turns import with_reasoning

# Rendering this unlikely word shows which kinds of content a template takes.
_PROBE = "Zq7probe"

_Render = Callable[[list[dict[str, Any]]], str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    """A conversation that has been checked, but not yet rendered."""

    messages: list[dict[str, Any]]
    """These come from `read_messages`, so a bare part stands where each image was."""
    tools: Tools | None
    variables: Mapping[str, object]
    chat_template: str | None = None
    continue_final_message: bool | str = False
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    part_separator: str = "\n"
    """This joins a message's parts for a template that takes only plain text."""

    def render(self, tokenizer: Tokenizer) -> str:
        """Return the prompt for the assistant's next turn. Encode it without special tokens."""
        render = partial(
            tokenizer.render_chat,
            tools=self.tools.definitions if self.tools else None,
            variables=self.variables,
            chat_template=self.chat_template,
        )
        messages = _fit_content(_fit_calls(self.messages, render), render, self.part_separator)
        messages = _fit_thoughts(messages, render)
        render = partial(render, messages, continue_final_message=self.continue_final_message)
        prompt = render()
        if self.tools is not None and self.tools.schema is None:
            # A template that fails without tools has read them.
            with contextlib.suppress(ValueError, TokenizerError):
                if prompt == render(tools=None):
                    raise UnsupportedError(
                        "the model's chat template leaves out the tools, so the model cannot "
                        'choose one. Use tool_choice="required", or name a tool'
                    )
        return prompt

    def choice(self, tokenizer: Tokenizer) -> Choice:
        """Return the formats in which the model writes calls and reasoning."""
        return choose(tokenizer, *self._probing(tokenizer), self.tool_parser, self.reasoning_parser)

    def forcing_tag(
        self, tokenizer: Tokenizer, reading: Reading, thinking: Thinking
    ) -> tuple[str | None, bool]:
        """Return `structural_tag` for the rendered chat. `thinking` has what the server does."""
        assert self.tools is not None
        choice = self.choice(tokenizer)
        thinking = thinking._replace(
            markers=[*choice.reasoning.thoughts, *default_entry().thoughts],
            opened=(reading.tail or "<think>") if reading.opens_thinking else "",
            is_invited=self.reasoning_parser is not None,
        )
        written = spelling(tokenizer, *self._probing(tokenizer), choice)
        return structural_tag(self.tools, written, thinking)

    def guarding_tag(self, tokenizer: Tokenizer) -> str | None:
        """Return `text_or_calls` for a chat whose tools are read as forced."""
        assert self.tools is not None
        written = spelling(tokenizer, *self._probing(tokenizer), self.choice(tokenizer))
        return text_or_calls(self.tools, written)

    def writer(self, tokenizer: Tokenizer) -> Writer:
        """Return what writes replies as the model would."""
        return writer_for(tokenizer, *self._probing(tokenizer), self.choice(tokenizer))

    def _probing(self, tokenizer: Tokenizer) -> tuple[Render, str]:
        """Return a function that renders a probe, and the template that it uses."""
        source = tokenizer._template_source(self.chat_template, has_tools=bool(self.tools))

        def render(messages: list[dict[str, Any]], tools: Any, opens_turn: bool) -> str:
            plain = partial(
                tokenizer.render_chat,
                tools=tools,
                variables={"add_generation_prompt": opens_turn},
                chat_template=source,
            )
            return plain(_fit_content(messages, plain))

        return render, source

    def reading(self, tokenizer: Tokenizer, prompt: str) -> Reading:
        """Return how to parse what the model adds to the rendered chat."""
        choice, tools = self.choice(tokenizer), self.tools
        is_forced = tools is not None and tools.schema is not None
        if tools and not (is_forced or choice.knows_calls):
            warnings.warn(
                "the chat template does not show how this model writes tool calls, so any but "
                "plain JSON calls will stay in the text. Name the format with tool_parser=",
                stacklevel=1,
            )
        known = choice.reply_format(has_tools=bool(tools), forces_list=is_forced)
        return Reading.after(prompt, self._prefill(), known, tools.parameters if tools else {})

    def _prefill(self) -> str:
        if not (field := self.continue_final_message):
            return ""
        given = self.messages[-1].get(field if isinstance(field, str) else "content") or ""
        return given if isinstance(given, str) else "".join(p.get("text", "") for p in given[-1:])


def read_messages(messages: object) -> tuple[list[dict[str, Any]], list[object]]:
    """Return copies of the messages as templates expect them, and their images in order."""
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise TypeError(f"messages must be a list of messages, got {type(messages).__name__}")
    read: list[dict[str, Any]] = []
    images: list[object] = []
    for index, given in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
            raise TypeError(f"{name} must be a mapping with a role, got {given!r:.80}")
        # A key that is present but null would pass a template's `in` test.
        message = {key: value for key, value in given.items() if value is not None}
        content = message.setdefault("content", "")
        if isinstance(content, list | tuple):
            message["content"] = [_part(f"{name}.content", part, images) for part in content]
        elif not isinstance(content, str):
            raise TypeError(f"{name}.content must be text or a list of parts, got {content!r:.80}")
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = [_call(f"{name}.tool_calls", call) for call in calls]
        read.append(message)
    if not read:
        raise ValueError("messages must not be empty")
    return read, images


def _part(name: str, part: Any, images: list[object]) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str()}:
            return dict(part)
        case (
            {"type": "image_url", "image_url": {"url": image}}
            | {"type": "image_url", "image_url": image}
            | {"type": "image", "image": image}
            | {"type": "image", "url": image}
        ):
            images.append(image)
            return {"type": "image"}
    raise ValueError(f"{name} may hold only text and images, got {part!r:.80}")


def _call(name: str, call: Any) -> dict[str, Any]:
    """OpenAI's arguments are JSON text, which a template would quote a second time."""
    if not isinstance(call, Mapping):
        raise TypeError(f"{name} must hold mappings, got {call!r:.80}")
    match call:
        case {"function": {"arguments": str(arguments)} as function}:
            try:
                return {
                    **call,
                    "function": {**function, "arguments": json.loads(arguments or "{}")},
                }
            except ValueError as error:
                raise ValueError(f"{name}: the arguments are not JSON: {error}") from None
    return dict(call)


def _fit_calls(messages: list[dict[str, Any]], render: _Render) -> list[dict[str, Any]]:
    """DeepSeek's templates want arguments as JSON text, and some want null for empty content."""
    if not any("tool_calls" in message for message in messages):
        return messages
    call = {"id": "call00001", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    for as_text, empty in ((False, ""), (True, ""), (True, None)):
        with contextlib.suppress(ValueError, TokenizerError):
            if _PROBE in render([{"role": "user", "content": "Go."}, _spelt(turn, as_text, empty)]):
                return [_spelt(m, as_text, empty) if "tool_calls" in m else m for m in messages]
    return messages


def _spelt(message: dict[str, Any], as_text: bool, empty: str | None) -> dict[str, Any]:
    def spelt(call: dict[str, Any]) -> dict[str, Any]:
        match call:
            case {"function": {"arguments": arguments} as function} if as_text:
                text = json.dumps(arguments, ensure_ascii=False)
                return call | {"function": {**function, "arguments": text}}
        return call

    calls = [spelt(call) for call in message["tool_calls"]]
    return message | {"content": message["content"] or empty, "tool_calls": calls}


def _fit_content(
    messages: list[dict[str, Any]], render: _Render, between: str = "\n"
) -> list[dict[str, Any]]:
    """Given the kind of content that it does not expect, a template may drop the text unnoticed."""
    contents = [message["content"] for message in messages]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    takes_parts = _shows([{"type": "text", "text": _PROBE}], render)
    if not takes_parts:
        if any(part["type"] == "image" for part in parts):
            raise UnsupportedError("the model's chat template has no place for images")
        contents = [
            between.join(p["text"] for p in c) if isinstance(c, list) else c for c in contents
        ]
    elif not _shows(_PROBE, render):
        contents = [[{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents]
    return [message | {"content": c} for message, c in zip(messages, contents, strict=True)]


def _fit_thoughts(messages: list[dict[str, Any]], render: _Render) -> list[dict[str, Any]]:
    """gpt-oss writes both a thought and text before a call, but its template takes only one."""

    def has_both(message: dict[str, Any]) -> bool:
        texts = (message["content"], with_reasoning(message).get("reasoning_content"))
        return "tool_calls" in message and all(text and isinstance(text, str) for text in texts)

    def joined(message: dict[str, Any]) -> dict[str, Any]:
        thought = f"{with_reasoning(message)['reasoning_content']}\n\n{message['content']}"
        return message | {"content": "", "reasoning_content": thought, "thinking": thought}

    def takes(turn: dict[str, Any]) -> bool:
        with contextlib.suppress(ValueError):
            render([{"role": "user", "content": "Go."}, turn])
            return True
        return False

    first = next(filter(has_both, messages), None)
    if first is None or takes(first) or not takes(joined(first)):
        return messages
    return [joined(message) if has_both(message) else message for message in messages]


def _shows(content: object, render: _Render) -> bool:
    with contextlib.suppress(ValueError):
        prompt = render([{"role": "user", "content": content}])
        return _PROBE in prompt and repr(_PROBE) not in prompt and f'"{_PROBE}"' not in prompt
    return False
