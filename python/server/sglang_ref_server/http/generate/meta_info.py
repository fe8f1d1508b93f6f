"""A reply's `meta_info`, apart from its logprobs and hidden states."""

import base64
import time
from collections.abc import Sequence
from typing import Any

from ...engine.events import Timing, Token, Update
from ...front_end import sglang
from ...front_end.cached_tokens import cached_tokens_details
from ...worker.generation.framing import Reply, sample_id
from ...worker.worker import Worker

# SGLang times these only for a request that generates.
_PHASES = frozenset(
    (
        *("storage_prefetch_wait", "storage_staging_wait", "before_queue", "other_queue"),
        *("forward_entry_time", "prefill_finished_time", "prefill_latency", "after_prefill"),
    )
)


def meta_info(reply: Reply, worker: Worker, received_at: float) -> dict[str, Any]:
    """Return plain values. `received_at` is the request's arrival by `time.monotonic`."""
    update = reply.update
    meta = _common(update, worker, received_at, reply.output)
    meta["reasoning_tokens"] = update.reasoning_tokens
    meta["completion_tokens"] = reply.completion_tokens
    meta["cached_tokens"] = update.cached_tokens
    meta["cached_tokens_details"] = cached_tokens_details(update)
    meta["dp_rank"] = None
    if update.request.conditioning.image_tokens:
        meta["image_tokens"] = update.request.conditioning.image_tokens
    if reply.output is not None:
        spans = sglang.version_spans(update, len(reply.output)) or [(meta["weight_version"], 0, 0)]
        meta["weight_versions"] = [{"version": v, "start": s, "end": e} for v, s, e in spans]
        meta |= _speculation(update, len(reply.output))
    return meta


def routed_experts(reply: Reply) -> dict[str, str]:
    """Return the key that a sample's last reply has, if it was asked for. This may be slow."""
    finish = reply.update.finish if reply.output is not None else None
    if finish is None or reply.update.request.experts_from is None:
        return {}
    return {"routed_experts": base64.b64encode(b"".join(finish.experts)).decode()}


def pooled_meta_info(update: Update, worker: Worker, received_at: float) -> dict[str, Any]:
    common = _common(update, worker, received_at, ())
    meta = {name: value for name, value in common.items() if name not in _PHASES}
    meta["finish_reason"] = {"type": "length", "length": 0, "ignored_stop": None}
    return meta | {"response_sent_to_client_ts": time.time()}


def finish_reason(update: Update, output: Sequence[Token]) -> dict[str, Any]:
    assert update.finish is not None
    if update.finish.reason == "abort":
        return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
    if update.finish.reason == "stop":
        return {"type": "stop", "matched": update.finish.matched}
    position = sglang.ignored_stop(update, output)
    ignored = {"position": position} if position else None
    return {"type": "length", "length": len(output), "ignored_stop": ignored}


def _common(
    update: Update, worker: Worker, received_at: float, output: Sequence[Token] | None
) -> dict[str, Any]:
    """Only a sample's last reply has the `output`."""
    request, versions = update.request, update.versions
    meta: dict[str, Any] = {
        "id": sample_id(request, update.index),
        "finish_reason": None if output is None else finish_reason(update, output),
        "prompt_tokens": len(request.prompt),
        "weight_version": versions[-1].version if versions else worker.engine.load.weight_version,
        "num_retractions": update.preemptions,
    }
    if output is not None:
        meta["e2e_latency"] = time.monotonic() - received_at
    if worker.deployment.config.enable_metrics and update.timing is not None:
        meta |= _times(update.timing, received_at, output)
    return meta


def _speculation(update: Update, tokens: int) -> dict[str, Any]:
    if not update.drafted_tokens:
        return {}
    steps = max(tokens - 1 - update.accepted_tokens, 1)  # The prompt's step draws the first token.
    return {
        "spec_accept_rate": update.accepted_tokens / update.drafted_tokens,
        "spec_accept_length": tokens / steps,
        "spec_num_correct_drafts": update.accepted_tokens,
        "spec_num_proposed_drafts": update.drafted_tokens,
        "spec_verify_ct": steps,
    }


def _times(timing: Timing, received_at: float, output: Sequence[Token] | None) -> dict[str, Any]:
    now = time.monotonic()
    epoch, queue_s = time.time() - now, timing.admitted_at - timing.queued_at
    times = {
        # Reading from storage is no phase of its own here, so the others include it.
        "storage_prefetch_wait": 0.0,
        "storage_staging_wait": 0.0,
        "forward_entry_time": epoch + timing.admitted_at,
        "prefill_finished_time": epoch + timing.prefilled_at,
        "queue_time": queue_s,
    }
    if output is None:
        return times
    times |= {
        "request_received_ts": epoch + received_at,
        "api_server_dispatch_finish_ts": epoch + timing.queued_at,
        "request_finished_ts": epoch + now,
        "first_token_latency": timing.prefilled_at - received_at,
        "before_queue": timing.queued_at - received_at,
        "other_queue": queue_s,
        "prefill_latency": timing.prefilled_at - timing.admitted_at,
        "after_prefill": 0.0,  # The prompt's last step draws the first token.
    }
    if len(output) > 1 and now > timing.prefilled_at:
        times["decode_throughput"] = (len(output) - 1) / (now - timing.prefilled_at)
    return times
