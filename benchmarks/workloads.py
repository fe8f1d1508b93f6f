"""The four fixed workloads. Every engine gets the same token ids, and decodes greedily past EOS."""

import random
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Timing:
    """How long one run of a workload took."""

    first_token_s: float  # This is measured on the first request.
    total_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """Requests that are sent together. `counts` says which tokens the rate is of."""

    title: str
    requests: int
    shared_tokens: int = 0
    own_tokens: int
    new_tokens: int
    counts: Literal["decode", "prefill", "output"]

    @property
    def prompt_tokens(self) -> int:
        return self.shared_tokens + self.own_tokens

    def prompts(self, vocab_size: int) -> list[list[int]]:
        chance = random.Random(0)
        shared = chance.choices(range(vocab_size), k=self.shared_tokens)
        return [
            shared + chance.choices(range(vocab_size), k=self.own_tokens)
            for _ in range(self.requests)
        ]

    def tokens_per_s(self, timing: Timing) -> float:
        if self.counts == "decode":
            return (self.new_tokens - 1) / (timing.total_s - timing.first_token_s)
        tokens = self.prompt_tokens if self.counts == "prefill" else self.new_tokens
        return self.requests * tokens / timing.total_s


WORKLOADS = {
    "A": Workload(title="one stream", requests=1, own_tokens=32, new_tokens=128, counts="decode"),
    "B": Workload(title="16 streams", requests=16, own_tokens=128, new_tokens=64, counts="output"),
    "C": Workload(title="prefill", requests=1, own_tokens=1024, new_tokens=1, counts="prefill"),
    "D": Workload(
        title="shared prefix",
        requests=16,
        shared_tokens=512,
        own_tokens=16,
        new_tokens=16,
        counts="output",
    ),
}
