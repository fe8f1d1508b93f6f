"""What the name of a column means: a prompt, an option, a mistyped option, or nothing."""

import functools
import re
import types
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from sglang_scheduler import ChatOptions
from sglang_scheduler._checks import shown

DIALOGUE_COLUMNS = ("conversations", "conversation")
CHAT_COLUMNS = ("messages", *DIALOGUE_COLUMNS, "turns")
PROMPT_COLUMNS = (
    "prompt",
    "messages",
    *DIALOGUE_COLUMNS,
    "instruction",
    "question",
    "text",
    "turns",
)
"""The first of these that a row has is its prompt."""
IF_ONLY_DATA = "(If it is only data, use --ignore-column)"

# Other programs' names for our options, without their underscores.
_SYNONYMS = {
    "max_new_tokens": ("maxtokens", "maxcompletiontokens", "maxoutputtokens", "maxlength"),
    "min_new_tokens": ("mintokens",),
    "temperature": ("temp", "dosample"),
    "n": ("numreturnsequences",),
    "seed": ("samplingseed",),
    "stop": ("stopsequences", "stopstrings", "stopwords"),
    "logprobs": ("returnlogprob",),
    "top_logprobs": ("toplogprobsnum",),
    "json_schema": ("responseformat", "guidedjson"),
    "regex": ("guidedregex",),
    "lora_id": ("lorapath",),
    "template_variables": ("chattemplatekwargs",),
    "images": ("imagedata", "imageurl"),
}
# Each is one letter from an option, but is far likelier to be meant as it stands.
_ORDINARY_WORDS = (
    *("step", "shop", "speed", "feed", "need", "seen", "send", "min", "mins"),
    *("decade", "decoded", "decoder", "intokens"),
)
_SHORTEST_TYPO = 4  # Every single letter is one slip from `n`.
_LONG_NAME = 10  # A name this long is still recognised after two slips.


@dataclass(frozen=True, slots=True)
class Choice:
    """What the user said about the columns."""

    prompt_field: str | None = None
    ignored: frozenset[str] = frozenset()
    """These names are `folded`."""

    def ignores(self, name: str) -> bool:
        return folded(name) in self.ignored

    def beside(self, prompt_column: str) -> "Choice":
        """Return the choice for a row's other columns. A data set's `metadata` is not gRPC's."""
        if folded(prompt_column) in ("prompt", "messages"):
            return self
        return replace(self, ignored=self.ignored | {"metadata"})

    def prompt_column(self, names: Iterable[str]) -> str | None:
        given = list(names)
        usable = {folded(name): name for name in reversed(given) if not self.ignores(name)}
        for wanted in [self.prompt_field] if self.prompt_field else PROMPT_COLUMNS:
            if wanted in given and not self.ignores(wanted):
                return wanted
            if folded(wanted) in usable:
                return usable[folded(wanted)]
        return None

    def no_prompt(self, names: Iterable[str]) -> str:
        """Return what to say of a row or a header in which `prompt_column` finds nothing."""
        given = list(names)
        has = ", ".join(map(shown, given[:8])) + ", ..." * (len(given) > 8) or "nothing"
        if self.prompt_field:
            return f"has no {self.prompt_field!r}, which --prompt-field names. It has {has}"
        return (
            'has no "prompt" or "messages", nor another column that usually holds a prompt. '
            f"It has {has}. Name the prompt's with --prompt-field"
        )


@functools.lru_cache(1024)
def folded(name: str) -> str:
    """Return a heading such as "Top P" as we would spell it."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


@functools.cache
def option_types() -> Mapping[str, tuple[object, ...]]:
    """Return the types that each of the client's keywords takes."""
    unions = (typing.Union, types.UnionType)
    return {
        name: typing.get_args(hint) if typing.get_origin(hint) in unions else (hint,)
        for name, hint in typing.get_type_hints(ChatOptions).items()
    }


def refuse_near_miss(name: str) -> None:
    """Raise if a name that is no option was probably meant as one."""
    if folded(name) in ("sampling_params", "generation_config"):
        advice = "give each option a column of its own"
    elif option := _nearest_option(name):
        advice = f"did you mean {option!r}?"
    else:
        return
    raise ValueError(f"{shown(name)} is not an option: {advice} {IF_ONLY_DATA}")


@functools.lru_cache(1024)
def _nearest_option(name: str) -> str | None:
    word = re.sub(r"[\W_]+", "", name.casefold())
    if word in _ORDINARY_WORDS:
        return None
    spellings = {option.replace("_", ""): option for option in option_types()}
    spellings |= {other: option for option, others in _SYNONYMS.items() for other in others}
    if word in spellings:
        return spellings[word]
    for slips, shortest in ((1, _SHORTEST_TYPO), (2, _LONG_NAME)):
        for spelling, option in spellings.items():
            # The short synonyms have too many neighbours, such as "team".
            least = shortest if spelling == option.replace("_", "") else max(shortest, 8)
            if len(spelling) >= least and _is_within(slips, word, spelling):
                return option
    return None


def _is_within(slips: int, a: str, b: str) -> bool:
    """A slip adds, drops or replaces a letter, or swaps two neighbours."""
    if a == b or not slips or abs(len(a) - len(b)) > slips:
        return a == b
    while a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[1::-1]:
        rests.append((a[2:], b[2:]))
    return any(_is_within(slips - 1, *rest) for rest in rests)
