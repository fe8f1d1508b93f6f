"""Puts a rule's reasoning and tool calls into the model's markup, to suit each request."""

import json
from collections.abc import Sequence

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.script import Rule
from sglang_scheduler.text._chat import Chat
from sglang_scheduler.text._replies.writing import Call, Forced, Reply, Setting
from sglang_scheduler.text._tools import read_tools

from ...engine.request import Request
from ..deployment import Deployment
from ..generation.params import Grammar

_TAIL_TOKENS = 256  # These show what the prompt has opened, even at a byte for each token.


class Markup:
    """The outputs of a rule with `reasoning` or `tool_calls`. Its work is too slow for the loop."""

    def __init__(self, rule: Rule, texts: Sequence[str], deployment: Deployment) -> None:
        """Raises ValueError, with a text that begins with the field."""
        tokenizer, config = deployment.tokenizer, deployment.config
        assert tokenizer is not None and deployment.encode_text is not None
        self._tokenizer, self._encode = tokenizer, deployment.encode_text
        self._calls = calls = rule.tool_calls or ()
        chat = Chat(
            messages=[],
            tools=read_tools([{"name": call["name"]} for call in calls[:1]], None),
            variables={},
            tool_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
        )
        try:
            self._writer = writer = chat.writer(tokenizer)
        except TokenizerError as error:
            name = "tool_calls" if calls else "reasoning"
            raise ValueError(f"{name} needs the model's format, but {error}") from None
        self._replies = [Reply(rule.reasoning, text, calls) for text in texts]
        writer.check(Reply(rule.reasoning, "Text." * any(texts), calls))
        eos = deployment.metadata.eos_token_ids
        own = [each for each in eos if calls and tokenizer.token_text(each) == writer.calls_stop]
        self._stop = (own or eos)[:1]
        self._outputs: dict[Setting, tuple[tuple[int, ...], ...]] = {}

    def outputs(self, setting: Setting) -> tuple[tuple[int, ...], ...]:
        if setting not in self._outputs:
            texts = (self._writer.write(reply, setting) for reply in self._replies)
            encoded = (self._encode(text, add_special_tokens=False) for text in texts)
            self._outputs[setting] = tuple((*ids, *self._stop) for ids in encoded)
        return self._outputs[setting]

    def setting(self, request: Request, grammar: Grammar | None) -> Setting:
        tail = self._tokenizer.decode(request.prompt[-_TAIL_TOKENS:], skip_special_tokens=False)
        return self._writer.setting_after(tail)._replace(
            must_think=request.reasoning_end is not None, forced=_forced(grammar, self._calls)
        )


def _forced(grammar: Grammar | None, calls: Sequence[Call]) -> Forced | None:
    """Gateways force calls with the schema of a list, or of the named tool's arguments."""
    if not calls or grammar is None or grammar.kind != "json_schema":
        return None
    match json.loads(grammar.text):  # It has been compiled, so it is JSON.
        case {"type": "array"}:
            return "list"
        # Any other schema is the caller's format for a text, which a call need not have.
        case {"properties": dict(known)} as schema if len(calls) == 1:
            given = calls[0]["arguments"].keys()
            if given <= known.keys() and all(key in given for key in schema.get("required", ())):
                return "arguments"
    return None
