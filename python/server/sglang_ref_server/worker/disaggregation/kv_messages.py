"""What a decode worker asks a prefill worker, and what it gets back."""

import hashlib
from dataclasses import dataclass

from ...engine.load import Load
from ...engine.request import Request
from ..deployment import Deployment


@dataclass(frozen=True, slots=True, kw_only=True)
class KvQuery:
    room: str
    request_id: str
    # These two are digests, which must equal the prefill worker's.
    model: str
    prompt: str


@dataclass(frozen=True, slots=True, kw_only=True)
class KvPiece:
    """The first piece of a transfer has the facts, and the later ones have the data."""

    seed: int = 0
    cached_tokens: int = 0
    is_stale: bool = False  # The weights changed meanwhile, so no data follows.
    data: bytes = b""


def model_digest(deployment: Deployment, load: Load) -> str:
    return f"{deployment.kv_layout}:{load.weights_digest}"


def prompt_digest(request: Request) -> str:
    """Leave out the images' vectors, which differ by rounding from one machine to the next."""
    key = request.conditioning.page_key(0, request.prompt)
    inserts = request.conditioning.inserts  # A grid decides the positions of the output too.
    places = tuple((str(tuple(each.grid)) if each.grid else "", each.start) for each in inserts)
    return hashlib.sha256(key._replace(inserts=places).digest(b"")).hexdigest()
