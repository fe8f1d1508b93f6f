"""Makes a chat's prompt, and settles how its replies are held and read. This is slow work."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from sglang_scheduler.errors import TokenizerError, UnsupportedError
from sglang_scheduler.text import Tokenizer
from sglang_scheduler.text._chat import Chat
from sglang_scheduler.text._forcing.constraint import Thinking
from sglang_scheduler.text._replies.choice import Reading, marker_ids
from sglang_scheduler.text._replies.fields import Role
from sglang_scheduler.text._replies.table import combine, default_entry, textual_entry

from ...worker import checks, executors, limits
from ...worker.deployment import Deployment
from ...worker.errors import invalid
from ...worker.generation.params import Grammar
from ...worker.generation.prompts import need_tokenizer
from ..fields import Fields
from ..route import Call
from .constraints import is_constrained
from .messages import as_text, functions_of, messages_of, tools_of, variables_of

_log = logging.getLogger(__name__)
_TAIL_TOKENS = 64  # This much of a prompt shows whether it has opened a thought.


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatPrompt:
    ids: Sequence[int]
    images: Sequence[str]
    reading: Reading | None  # Without one, the whole reply is its content.
    marker_ids: frozenset[int]
    call_prefix: str  # The ids of tool calls begin so.
    calls_grammar: Grammar | None
    delays_constraint: bool  # The constraint starts only after the thinking.


async def chat_prompt(deployment: Deployment, call: Call, body: Fields) -> ChatPrompt:
    pool = deployment.executors.for_text(len(call.data))
    return await executors.run(pool, partial(_chat_prompt, deployment, body))


async def tokenize_messages(deployment: Deployment, call: Call, body: Fields) -> Sequence[int]:
    """Return the prompt of a chat, or with `add_generation_prompt`, just the messages' tokens."""

    def work() -> Sequence[int]:
        chat, _ = _chat(deployment, body)
        opens_turn = body.get("add_generation_prompt", bool, None)
        if opens_turn is None:
            return _encoded(deployment, chat)[0]
        if chat.continue_final_message and not opens_turn:
            raise invalid("continue_final_message", "needs add_generation_prompt")
        chat = replace(chat, variables={**chat.variables, "add_generation_prompt": opens_turn})
        specials = body.get("add_special_tokens", bool, False)
        return _encoded(deployment, chat, as_given=True, adds_specials=specials)[0]

    return await executors.run(deployment.executors.for_text(len(call.data)), work)


def _chat(deployment: Deployment, body: Fields) -> tuple[Chat, list[str]]:
    messages, images = messages_of(body)
    last = messages[-1]
    may_continue = last["role"] == "assistant" and isinstance(as_text(last["content"]), str)
    chat = Chat(
        messages=messages,
        tools=tools_of(body, functions_of(body), body.values.get("tool_choice")),
        variables=variables_of(body),
        continue_final_message=body.get("continue_final_message", bool, False) and may_continue,
        tool_parser=deployment.config.tool_call_parser,
        reasoning_parser=deployment.config.reasoning_parser,
        part_separator=" ",
    )
    return chat, images


def _encoded(
    deployment: Deployment, chat: Chat, *, as_given: bool = False, adds_specials: bool = False
) -> tuple[Sequence[int], str]:
    """Return the prompt's ids and text. A last assistant turn is treated as SGLang treats it."""
    tokenizer, encode = need_tokenizer("messages", deployment), deployment.encode_text
    assert encode is not None
    *earlier, last = messages = chat.messages
    text, prefill = as_text(last["content"]), ""
    if last["role"] == "assistant" and isinstance(text, str):
        if chat.continue_final_message:
            messages, prefill = earlier, text
        elif not (as_given or "reasoning_content" in last):
            messages = [*earlier, {"role": "user", "content": text}]
    try:
        head = _rendered(tokenizer, replace(chat, messages=messages, continue_final_message=False))
        checks.count("messages", len(head) + len(prefill), limits.TEXT_CHARS, "characters")
        ids = [*encode(head, add_special_tokens=adds_specials)]
        return [*ids, *encode(prefill, add_special_tokens=False)], head + prefill
    except (ValueError, TokenizerError, UnsupportedError) as error:
        raise invalid("messages", str(error)) from None


def _rendered(tokenizer: Tokenizer, chat: Chat) -> str:
    try:
        return chat.render(tokenizer)
    except UnsupportedError:
        if chat.tools is None:
            raise
    # SGLang serves such a chat, whose caller may have described the tools in a message.
    prompt = replace(chat, tools=None).render(tokenizer)
    _warn_of_unseen_tools()
    return prompt


@cache
def _warn_of_unseen_tools() -> None:
    _log.warning("the chat template leaves out a request's tools, so the model does not see them")


def _chat_prompt(deployment: Deployment, body: Fields) -> ChatPrompt:
    tokenizer, (chat, images) = need_tokenizer("messages", deployment), _chat(deployment, body)
    if body.has("input_ids"):
        given, vocab_size = body.list_of("input_ids", int), deployment.metadata.vocab_size
        ids: Sequence[int] = checks.token_ids("input_ids", given, vocab_size, limits.TEXT_CHARS)
        text = tokenizer.decode(ids[-_TAIL_TOKENS:], skip_special_tokens=False)
    else:
        ids, text = _encoded(deployment, chat)
    try:
        choice, reading = chat.choice(tokenizer), chat.reading(tokenizer, text)
    except TokenizerError as error:
        raise invalid("messages", str(error)) from None
    grammar: Grammar | None
    if chat.tools and chat.tools.forced:
        grammar, delays = _forcing(tokenizer, chat, reading, body)
    else:
        grammar, end = _guard(tokenizer, chat, body), deployment.config.reasoning_end
        closers = [each[1] for each in choice.reasoning.thoughts or default_entry().thoughts]
        thinks = end in closers and (reading.opens_thinking or _is_invited(chat, text, end))
        delays = thinks and is_constrained(body)
    shown: Reading | None = reading
    if not body.get("separate_reasoning", bool, True):
        calls_only = combine(choice.tools, textual_entry(), Role.CALLS)
        shown = Reading(calls_only, reading.tools) if chat.tools else None
    return ChatPrompt(
        ids=ids,
        images=images,
        reading=shown,
        marker_ids=marker_ids(tokenizer, shown.reply_format) if shown else frozenset(),
        # Mistral's templates refuse any past call whose id is not nine letters and digits.
        call_prefix="" if choice.tools.name == "mistral" else "call_",
        calls_grammar=grammar,
        delays_constraint=delays,
    )


def _is_invited(chat: Chat, prompt: str, reasoning_end: str) -> bool:
    """An operator who names a reasoning parser expects a thought, unless the chat turns it off."""
    is_off = any(chat.variables.get(key) is False for key in ("thinking", "enable_thinking"))
    has_passed = chat.continue_final_message or prompt.rstrip().endswith(reasoning_end)
    return chat.reasoning_parser is not None and not (is_off or has_passed)


def _forcing(
    tokenizer: Tokenizer, chat: Chat, reading: Reading, body: Fields
) -> tuple[Grammar, bool]:
    """Return the grammar of forced calls, and whether it must wait for the thinking to end."""
    assert chat.tools is not None
    if is_constrained(body):
        raise invalid("tool_choice", "cannot force a call beside response_format, regex or ebnf")
    tag, delays = chat.forcing_tag(tokenizer, reading, Thinking())
    if tag is None:
        return Grammar("tools", "json_schema", json.dumps(chat.tools.schema)), delays
    return Grammar("tools", "structural_tag", tag), delays


def _guard(tokenizer: Tokenizer, chat: Chat, body: Fields) -> Grammar | None:
    """Return the grammar that holds a call of the model's own choice to a strict tool's schema."""
    functions = [each["function"] for each in chat.tools.definitions] if chat.tools else []
    if is_constrained(body) or not any(each.get("strict") for each in functions):
        return None
    tag = replace(chat, tools=tools_of(body, functions, "required")).guarding_tag(tokenizer)
    if tag is None:
        problem = "strict needs a forced call, since this model's own calls cannot be constrained"
        raise invalid("tools", problem)
    return Grammar("tools", "structural_tag", tag)
