"""Which of vLLM's habits the stand-in has. docs/reference/stand-ins.md tells it in words."""

from dataclasses import dataclass, replace

from ....worker.generation.framing import StreamFormat
from ....worker.generation.params import VLLM, VLLM_EXACT, Semantics


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    semantics: Semantics
    stream: StreamFormat
    no_token: int  # GetModelInfo gives this id for a special token that the model lacks.
    has_additions: bool = True  # These are the trailer of weight versions, and reflection's `v1`.


_STREAM = StreamFormat(ending="repeated", counts_so_far=False)
DEFAULT = Dialect(semantics=VLLM, stream=_STREAM, no_token=-1)
EXACT = Dialect(
    semantics=VLLM_EXACT,
    stream=replace(_STREAM, always_chunks_last=True),
    no_token=0,
    has_additions=False,
)
