"""One sample of a chat as a message, or as the deltas of one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._replies.parser import ChatParser

from ...worker.deployment import Deployment
from ...worker.generation.framing import Reply
from ..fields import Fields
from ..generate.frames import FrameWriter
from .exchange import Chunk, ending, last_state, output_ids
from .prompts import ChatPrompt
from .shapes import arguments_text, chat_logprobs, escaped


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatFormat:
    """How one request wants its choices. Its samples share it."""

    body: Fields
    prompt: ChatPrompt
    tokenizer: Tokenizer
    hidden_size: int
    has_tools: bool
    most_calls: int | None
    streams_reasoning: bool
    keeps_stop: bool
    shows_prompt_ids: bool
    shows_output_ids: bool
    new_frames: Callable[[], FrameWriter] | None  # With this, a choice has `meta_info`.

    @classmethod
    def of(
        cls,
        body: Fields,
        prompt: ChatPrompt,
        deployment: Deployment,
        new_frames: Callable[[], FrameWriter],
    ) -> "ChatFormat":
        assert deployment.tokenizer is not None
        shows_ids = body.get("return_token_ids", bool, False)
        return cls(
            body=body,
            prompt=prompt,
            tokenizer=deployment.tokenizer,
            hidden_size=deployment.capabilities.hidden_size,
            has_tools=bool(prompt.reading and prompt.reading.tools),
            most_calls=None if body.get("parallel_tool_calls", bool, True) else 1,
            streams_reasoning=body.get("stream_reasoning", bool, True),
            keeps_stop=body.get("no_stop_trim", bool, False),
            shows_prompt_ids=body.get("return_prompt_token_ids", bool, False) or shows_ids,
            shows_output_ids=shows_ids,
            new_frames=new_frames if body.get("return_meta_info", bool, False) else None,
        )

    def new_parser(self) -> ChatParser | None:
        if (reading := self.prompt.reading) is None:
            return None
        return reading.parser(keeps_spaces=True, id_prefix=self.prompt.call_prefix)


class ChatChoice:
    """The `Choice` of a chat. A call is shown once it is whole, so none is ever taken back."""

    def __init__(self, form: ChatFormat) -> None:
        self.reasoning_tokens = 0
        self._form, self._parser = form, form.new_parser()
        # A second parser reads token by token until the answer begins, to count the thinking.
        self._counter = form.new_parser()
        self._tokens_read = self._calls_shown = 0
        self._held_thoughts: list[str] = []
        self._has_begun = False

    def whole(self, reply: Reply) -> dict[str, Any]:
        form, (text, thought, calls) = self._form, self._read(reply)
        message = {
            "role": "assistant",
            "content": text.strip() if calls else text,
            "reasoning_content": thought or None,
        }
        choice = {
            "message": message | ({"tool_calls": calls} if calls else {}),
            "logprobs": self._logprobs(reply),
            **self._ending(reply),
            **last_state(form.body, reply, form.hidden_size),
        }
        if choice["finish_reason"] == "tool_calls":
            choice["matched_stop"] = None
        if form.shows_prompt_ids:
            choice["prompt_token_ids"] = reply.update.request.prompt
        if form.shows_output_ids:
            choice["response_token_ids"] = output_ids(reply)
        if form.new_frames is not None:
            meta = msgspec.json.decode(form.new_frames().frame(reply, None))["meta_info"]
            choice["meta_info"] = meta | {"reasoning_tokens": self.reasoning_tokens}
        return choice

    def chunks(self, reply: Reply) -> Iterator[Chunk]:
        if not self._has_begun:
            self._has_begun = True
            yield Chunk(_choice(role="assistant", content=""), may_count=False)
        text, thought, calls = self._read(reply)
        plain = (
            [_choice(reasoning_content=due)] if (due := self._due_thought(thought, reply)) else []
        )
        parsed: list[dict[str, Any]] = []
        if text:  # SGLang spells out more nulls in whatever has passed its parser of calls.
            (parsed if self._form.has_tools else plain).append(_choice(content=text))
        for call in calls:
            function = call["function"]
            parsed.append(_choice(tool_calls=[call | {"function": function | {"arguments": ""}}]))
            rest = call | {"id": None, "function": function | {"name": None}}
            parsed.append(_choice(tool_calls=[rest]))
        logprobs = self._logprobs(reply) if reply.tokens else None
        if plain:
            plain[0]["logprobs"], logprobs = logprobs, None
        yield from map(Chunk, plain)
        yield from map(_spelled_out, parsed)
        if logprobs:
            yield Chunk(_choice() | {"logprobs": logprobs})
        if reply.output is not None:
            yield Chunk(_choice() | self._ending(reply), may_count=False)
            if state := last_state(self._form.body, reply, self._form.hidden_size):
                yield _spelled_out(_choice(**state))._replace(may_count=False)

    def _due_thought(self, thought: str, reply: Reply) -> str:
        if self._form.streams_reasoning:
            return thought
        self._held_thoughts.append(thought)
        if self._parser and self._parser.is_thinking and reply.output is None:
            return ""
        held, self._held_thoughts = self._held_thoughts, []
        return "".join(held)

    def _read(self, reply: Reply) -> tuple[str, str, list[dict[str, Any]]]:
        """Return the reply's new content, reasoning and whole calls."""
        if (parser := self._parser) is None:
            return reply.text, "", []
        self._count_thinking(reply)
        is_final = reply.output is not None
        text, thought, _ = parser.push(reply.text, final=is_final, stop=self._trimmed_stop(reply))
        calls = [
            {
                "id": escaped(each.id),
                "index": each.index,
                "type": "function",
                "function": {
                    "name": escaped(each.name),
                    "arguments": arguments_text(each.arguments),
                },
            }
            for each in parser.calls[self._calls_shown : self._form.most_calls]
        ]
        self._calls_shown += len(calls)
        return text, thought, calls

    def _count_thinking(self, reply: Reply) -> None:
        """Count up to the token that ends the thought."""
        for token in reply.tokens:
            if (counter := self._counter) is None:
                return
            self._tokens_read += 1
            was_thinking = counter.is_thinking
            piece = self._form.tokenizer.token_text(token.token_id)
            text, thought, calls = counter.push(piece, final=False)
            if was_thinking or thought or counter.is_thinking:
                self.reasoning_tokens = self._tokens_read
            if text or calls:
                self._counter = None

    def _trimmed_stop(self, reply: Reply) -> str:
        """The stop that the text leaves out may be what closes a call."""
        matched = ending(reply)["matched_stop"]
        if matched is None or self._form.keeps_stop:
            return ""
        if isinstance(matched, str):
            return matched
        is_stop = matched in reply.update.request.stopping.token_ids
        return self._form.tokenizer.token_text(matched) if is_stop else ""

    def _logprobs(self, reply: Reply) -> dict[str, Any] | None:
        is_wanted = reply.update.request.logprobs is not None
        return chat_logprobs(self._form.tokenizer, reply.tokens) if is_wanted else None

    def _ending(self, reply: Reply) -> dict[str, Any]:
        keys = ending(reply)
        has_called = self._calls_shown and keys["finish_reason"] == "stop"
        return keys | {"finish_reason": "tool_calls"} if has_called else keys


def _choice(**given: Any) -> dict[str, Any]:
    delta = {"reasoning_content": None, **given}
    return {"delta": delta, "logprobs": None, "finish_reason": None, "matched_stop": None}


def _spelled_out(choice: dict[str, Any]) -> Chunk:
    delta = {"role": None, "content": None, **choice["delta"]}
    return Chunk(choice | {"delta": delta}, has_null_usage=True)
