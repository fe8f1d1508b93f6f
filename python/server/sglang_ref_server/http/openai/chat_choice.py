"""One sample of a chat as a message, or as the deltas of one."""

import json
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
from .exchange import ending, last_state, output_ids
from .prompts import ChatPrompt
from .shapes import chat_logprobs

_NO_DELTA = dict.fromkeys(("role", "content", "reasoning_content"))


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatFormat:
    """How one request wants its choices. Its samples share it."""

    body: Fields
    prompt: ChatPrompt
    tokenizer: Tokenizer
    hidden_size: int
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
            most_calls=None if body.get("parallel_tool_calls", bool, True) else 1,
            streams_reasoning=body.get("stream_reasoning", bool, True),
            keeps_stop=body.get("no_stop_trim", bool, False),
            shows_prompt_ids=body.get("return_prompt_token_ids", bool, False) or shows_ids,
            shows_output_ids=shows_ids,
            new_frames=new_frames if body.get("return_meta_info", bool, False) else None,
        )

    def new_parser(self) -> ChatParser | None:
        reading = self.prompt.reading
        return reading and reading.parser(keeps_spaces=True, id_prefix=self.prompt.call_prefix)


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

    def chunks(self, reply: Reply) -> Iterator[dict[str, Any]]:
        if not self._has_begun:
            self._has_begun = True
            yield _chunk({"reasoning_content": None, "role": "assistant", "content": ""})
        deltas = self._deltas(reply)
        if reply.tokens and (logprobs := self._logprobs(reply)):
            yield _chunk(next(deltas, {"reasoning_content": None})) | {"logprobs": logprobs}
        yield from map(_chunk, deltas)
        if reply.output is not None:
            yield _chunk({"reasoning_content": None}) | self._ending(reply)
            if state := last_state(self._form.body, reply, self._form.hidden_size):
                yield _chunk(_NO_DELTA | state)

    def _deltas(self, reply: Reply) -> Iterator[dict[str, Any]]:
        text, thought, calls = self._read(reply)
        if not self._form.streams_reasoning:
            self._held_thoughts.append(thought)
            is_open = self._parser and self._parser.is_thinking and reply.output is None
            thought, held = "", self._held_thoughts
            if not is_open:
                thought, self._held_thoughts = "".join(held), []
        if thought:
            yield {"reasoning_content": thought}
        if text:
            yield {"reasoning_content": None, "content": text}
        for call in calls:
            function = call["function"]
            yield _NO_DELTA | {"tool_calls": [call | {"function": function | {"arguments": ""}}]}
            rest = call | {"id": None, "function": function | {"name": None}}
            yield _NO_DELTA | {"tool_calls": [rest]}

    def _read(self, reply: Reply) -> tuple[str, str, list[dict[str, Any]]]:
        """Return the reply's new content, reasoning and whole calls."""
        if (parser := self._parser) is None:
            return reply.text, "", []
        self._count_thinking(reply)
        is_final = reply.output is not None
        text, thought, _ = parser.push(reply.text, final=is_final, stop=self._trimmed_stop(reply))
        calls = [
            {
                "id": each.id,
                "index": each.index,
                "type": "function",
                "function": {
                    "name": each.name,
                    "arguments": json.dumps(each.arguments, ensure_ascii=False),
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


def _chunk(delta: dict[str, Any]) -> dict[str, Any]:
    return {"delta": delta, "logprobs": None, "finish_reason": None, "matched_stop": None}
