"""What a check asks of a server, in no protocol's terms."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict

# Low ids are in every vocabulary, and these are past the special tokens of most.
PROMPT = (72, 101, 108, 109, 111, 44, 87, 98)


def new_id() -> str:
    """Make a request id that begins no other request's, since SGLang aborts by prefix."""
    return f"check-{secrets.token_hex(16)}"


class Sampling(TypedDict, total=False):
    """Sampling options. An adapter sends each as it is, because some checks send bad values."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    min_new_tokens: int
    ignore_eos: bool
    stop: list[str]
    stop_token_ids: list[int]
    stream_interval: int
    regex: str
    json_schema: str
    ebnf_grammar: str
    structural_tag: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """A request to generate. Unless `sampling` says otherwise, it is greedy and ignores EOS."""

    prompt: Sequence[int] = PROMPT
    text: str | None = None
    """A prompt as text, which is sent in place of `prompt` if the dialect carries text."""
    batch: Sequence[Sequence[int]] = ()
    """Several prompts, which are sent in place of `prompt` if the dialect takes batches."""
    tokens: int | None = 4
    """The most tokens to generate. None leaves the limit unset."""
    n: int = 1
    stream: bool = False
    top: int | None = None
    """The number of entries in a top row. None asks for no output logprobs."""
    score_from: int | None = None
    """The first position of the prompt to score. None asks for no prompt logprobs."""
    token_ids_logprob: Sequence[int] = ()
    """Tokens whose logprobs are wanted at every step."""
    bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    request_id: str = field(default_factory=new_id)
    padding_bytes: int = 0
    """The size of filler to send in some field that does not change the answer."""
    omits_prompt: bool = False
    """Whether to leave out the prompt's field altogether, which is not the same as no tokens."""
    sampling: Sampling = field(default_factory=lambda: Sampling())

    @property
    def features(self) -> set[str]:
        """The things that this request uses and a protocol may lack, as `Dialect.lacks` names."""
        used = {
            "n": self.n != 1,
            "zero_tokens": self.tokens == 0,
            "logprobs": self.top is not None,
            "scoring": self.score_from is not None,
            "partial_scoring": bool(self.score_from),
            "token_ids_logprob": bool(self.token_ids_logprob),
            "bias": bool(self.bias),
            "seed": self.seed is not None,
            "padding": self.padding_bytes > 0,
            "omitted_prompt": self.omits_prompt,
        }
        return {name for name, is_used in used.items() if is_used} | self.sampling.keys()
