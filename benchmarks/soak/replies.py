"""What a caller saw, whichever port it called."""

from collections import defaultdict
from dataclasses import dataclass, field

import grpc

Code = grpc.StatusCode
Samples = dict[int, list[tuple[int, float]]]  # A sample's index gives its tokens and logprobs.
HANG_S = 120


@dataclass(slots=True)
class Reply:
    """All that a caller saw of one call."""

    code: grpc.StatusCode = Code.UNKNOWN
    details: str = ""
    versions: list[str] = field(default_factory=list)
    samples: Samples = field(default_factory=dict)
    endings: list[tuple[int, str]] = field(default_factory=list)
    streamed: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
