"""Chooses the format of a model's replies, and says how one reply is to be read."""

import warnings
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.text._replies import probe
from sglang_scheduler.text._replies.fields import Role
from sglang_scheduler.text._replies.parser import ChatParser
from sglang_scheduler.text._replies.reply_format import ReplyFormat
from sglang_scheduler.text._replies.table import OWN, Entry, combine, default_entry, entries
from sglang_scheduler.text._tokenizer import Tokenizer

_T = TypeVar("_T")
_MOST_REMEMBERED = 32


class Choice(NamedTuple):
    """The entries by which a model writes its calls and its reasoning."""

    tools: Entry
    reasoning: Entry
    guessed: tuple[Role, ...]
    """The caller named no parser for these, so the default entry's fields count as well."""
    knows_calls: bool
    """It is false if the entry for tools is the default for want of a better one."""

    def reply_format(self, *, has_tools: bool, forces_list: bool = False) -> ReplyFormat:
        """Pass `forces_list` if a constraint has the model write its calls as a JSON list."""
        lenient = [Role.REASONING] if Role.REASONING in self.guessed else []
        if has_tools and (forces_list or Role.CALLS in self.guessed):
            lenient.append(Role.CALLS)
        return combine(self.tools if has_tools else None, self.reasoning, *lenient)


@dataclass(frozen=True, slots=True)
class Reading:
    """How the samples of one request are parsed."""

    reply_format: ReplyFormat
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    tail: str = ""
    opens_thinking: bool = False
    """The prompt has opened a thinking block."""

    @classmethod
    def after(
        cls, prompt: str, prefill: str, known: ReplyFormat, tools: Mapping[str, Mapping[str, Any]]
    ) -> "Reading":
        """Return the reading of what follows a prompt, whose end may be a `prefill`."""
        tail = known.tail(prompt, prefill)
        trial = ChatParser(tools, known, tail=tail + ".")
        # A checkpoint's anchor may take in the tag, and then the tail does not show it.
        return cls(known, tools, tail, trial.is_thinking or prompt.rstrip().endswith("<think>"))

    def parser(self, *, require_reasoning: bool = False, **style: Any) -> ChatParser:
        thinking = require_reasoning or self.opens_thinking
        return ChatParser(self.tools, self.reply_format, thinking=thinking, tail=self.tail, **style)


@dataclass(slots=True)
class _Learnt:
    """What is known of one tokenizer. Threads that race only do the same work twice."""

    own: Entry | None
    fault: str
    """This is why `own` is None."""
    probed: dict[object, tuple[Entry | None, Entry | None]] = field(default_factory=dict)
    spellings: dict[object, Mapping[str, Any]] = field(default_factory=dict)
    markers: dict[ReplyFormat, frozenset[int]] = field(default_factory=dict)


_LEARNT: weakref.WeakKeyDictionary[Tokenizer, _Learnt] = weakref.WeakKeyDictionary()


def choose(
    tokenizer: Tokenizer,
    render: probe.Render,
    template: object,
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
) -> Choice:
    """Go by the names, else the checkpoint's own format, else what `render` writes for a probe.

    `template` stands for `render` in the memory of earlier probes.
    """
    learnt = _learnt(tokenizer)
    own = learnt.own
    tools = _named("tool_parser", tool_parser, learnt) or _if_it_has(own, Role.CALLS)
    named_reasoning = _named("reasoning_parser", reasoning_parser, learnt)
    reasoning = named_reasoning or _if_it_has(own, Role.REASONING)
    if tools is None or reasoning is None:
        if (probed := learnt.probed.get(template)) is None:
            found = probe.find_tools(render)
            probed = _remember(
                learnt.probed, template, (found, probe.find_reasoning(render, found))
            )
        tools = tools or probed[0] or _if_it_has(named_reasoning, Role.CALLS)
        reasoning = reasoning or probed[1] or _if_it_has(tools, Role.REASONING)
    names = {Role.CALLS: tool_parser, Role.REASONING: reasoning_parser}
    guessed = tuple(role for role, name in names.items() if name is None)
    return Choice(
        tools or default_entry(), reasoning or own or default_entry(), guessed, bool(tools)
    )


def spelling(
    tokenizer: Tokenizer, render: probe.Render, template: object, choice: Choice
) -> Mapping[str, Any]:
    """Return how the model writes the calls of this choice. The arguments are as for `choose`."""
    known, key = _learnt(tokenizer).spellings, (template, choice.tools, choice.reasoning)
    if (found := known.get(key)) is None:
        found = _remember(known, key, probe.find_spelling(render, choice.tools, choice.reasoning))
    return found


def marker_ids(tokenizer: Tokenizer, known: ReplyFormat) -> frozenset[int]:
    """Return the special tokens that must stay in the text for a `ChatParser` to understand it."""
    markers = _learnt(tokenizer).markers
    if (ids := markers.get(known)) is None:
        specials = tokenizer.special_token_ids
        ids = frozenset(i for i in specials if known.spells(tokenizer.token_text(i)))
        _remember(markers, known, ids)
    return ids


def named_entry(tokenizer: Tokenizer | None, keyword: str, name: str) -> Entry:
    """Return the entry that one of `parser_names(keyword)` stands for."""
    learnt = _learnt(tokenizer) if tokenizer else _Learnt(None, "there is no tokenizer")
    entry = _named(keyword, name, learnt)
    assert entry is not None
    return entry


def _named(keyword: str, name: str | None, learnt: _Learnt) -> Entry | None:
    if name != OWN:
        return next((entry for entry in entries() if name in entry.parsers[keyword]), None)
    role = Role.CALLS if keyword == "tool_parser" else Role.REASONING
    if _if_it_has(learnt.own, role) is None:
        fault = learnt.fault or f"the model's response_template has no field {role.value[0]}"
        raise TokenizerError(f"{keyword}={OWN!r} cannot be used: {fault}")
    return learnt.own


def _if_it_has(entry: Entry | None, role: Role) -> Entry | None:
    return entry if entry and entry.fields(role) else None


def _learnt(tokenizer: Tokenizer) -> _Learnt:
    if (learnt := _LEARNT.get(tokenizer)) is None:
        learnt = _Learnt(None, "the model's tokenizer_config.json has no response_template")
        if (template := tokenizer._response_template) is not None:
            try:
                own = Entry({"name": OWN, OWN: template})
                _ = own.compiled
                learnt = _Learnt(own, "")
            except ValueError as error:
                learnt.fault = f"the model's response_template is unusable: {error}"
                warnings.warn(f"{learnt.fault}. The chat template is used instead", stacklevel=1)
        _LEARNT[tokenizer] = learnt
    return learnt


def _remember(memory: dict[Any, _T], key: object, value: _T) -> _T:
    if len(memory) >= _MOST_REMEMBERED:
        memory.clear()
    memory[key] = value
    return value
