"""How text is cut into words before BPE. A GGUF file only names the rule, as llama.cpp knows it."""

from dataclasses import dataclass

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_MARKS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join((_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _MARKS, _SPACES))
_QWEN2 = "|".join((_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}", _MARKS, _SPACES))
_TEKKEN = "|".join((*_CASED_WORDS, r"\p{N}", _MARKS_AND_SLASHES, _SPACES))
_GPT4O = "|".join(
    (*(f"{word}{_ENDINGS}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _MARKS_AND_SLASHES, _SPACES)
)


@dataclass(frozen=True, slots=True)
class Split:
    patterns: tuple[str, ...]  # Each one cuts the pieces that the one before it left.
    keeps_known_words: bool = False  # A word that is a token is not built up from merges.
    adds_bos: bool = False  # This counts if the file does not say.


SPLITS = {
    "gpt-2": Split((_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r"), Split((r"\p{N}", _GPT2))),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3"), Split((_LLAMA3,), True, True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Split((_LLAMA3,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "megrez"), Split((_QWEN2,))),
    "tekken": Split((_TEKKEN,), True, True),
    "gpt-4o": Split((_GPT4O,)),
}
