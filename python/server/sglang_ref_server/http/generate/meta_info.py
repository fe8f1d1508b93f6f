"""A reply's `meta_info`, apart from its logprobs and hidden states."""

import time
from collections.abc import Sequence
from typing import Any

from ...engine.events import Token, Update
from ...front_end import sglang
from ...front_end.cached_tokens import cached_tokens_details
from ...worker.generation.framing import Reply, sample_id
from ...worker.worker import Worker


def meta_info(reply: Reply, worker: Worker, received_at: float) -> dict[str, Any]:
    """Return plain values. `received_at` is the request's arrival by `time.monotonic`."""
    update, request = reply.update, reply.update.request
    version = update.versions[-1].version if update.versions else worker.engine.load.weight_version
    meta: dict[str, Any] = {
        "id": sample_id(request, update.index),
        "finish_reason": None,
        "prompt_tokens": len(request.prompt),
        "weight_version": version,
        "num_retractions": update.preemptions,
        "reasoning_tokens": update.reasoning_tokens,
        "completion_tokens": reply.completion_tokens,
        "cached_tokens": update.cached_tokens,
        "cached_tokens_details": cached_tokens_details(update),
        "dp_rank": None,
    }
    if reply.output is not None:
        spans = sglang.version_spans(update, len(reply.output)) or [(version, 0, 0)]
        meta["finish_reason"] = finish_reason(update, reply.output)
        meta["weight_versions"] = [{"version": v, "start": s, "end": e} for v, s, e in spans]
        meta["e2e_latency"] = time.monotonic() - received_at
    return meta


def finish_reason(update: Update, output: Sequence[Token]) -> dict[str, Any]:
    assert update.finish is not None
    if update.finish.reason == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    if update.finish.reason == "stop":
        return {"type": "stop", "matched": update.finish.matched}
    position = sglang.ignored_stop(update, output)
    ignored = {"position": position} if position else None
    return {"type": "length", "length": len(output), "ignored_stop": ignored}
