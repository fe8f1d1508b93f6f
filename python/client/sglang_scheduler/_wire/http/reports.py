"""What an HTTP server says about itself, in the client's types."""

import dataclasses
import json
from typing import Any

from sglang_scheduler import info
from sglang_scheduler._wire.http.calls import expecting_shape
from sglang_scheduler._wire.http.values import field, token_id, typed
from sglang_scheduler._wire.native import reports

_Object = dict[str, Any]
_NAMES = ("model_path", "tokenizer_path", "served_model_name", "model_type", "weight_version")
_COUNTS = (
    *("dp_rank", "num_running_reqs", "num_waiting_reqs", "num_used_tokens"),
    *("num_waiting_uncached_tokens", "max_total_num_tokens", "max_running_requests"),
)
_RATES = ("token_usage", "gen_throughput", "cache_hit_rate", "utilization")
_SECTIONS = ("memory", "speculative", "lora", "disaggregation", "queues")


def cards(reply: _Object) -> list[_Object]:
    return [typed(card, dict) for card in reply["data"]]


def model(told: _Object, server: _Object, listed: list[_Object]) -> info.ModelInfo:
    with expecting_shape("/model_info or /server_info"):
        defaults = told.get("preferred_sampling_params") or {}
        known = reports.model(
            **{name: field(told, name, "") for name in _NAMES},
            architectures=[typed(each, str) for each in field(told, "architectures", list[Any]())],
            is_generation=field(told, "is_generation", True),
            supports_vision=field(told, "has_image_understanding", False),
            max_context_length=field(listed[0] if listed else {}, "max_model_len", 0) or None,
            max_req_input_len=field(server, "max_req_input_len", 0),
            default_sampling=dict(json.loads(defaults) if isinstance(defaults, str) else defaults),
        )
        details = field(server, "model_details", _Object())
        return _with_details(known, details) if details else known


def _with_details(known: info.ModelInfo, details: _Object) -> info.ModelInfo:
    """Only this project's server tells these."""
    labels = {int(at): typed(name, str) for at, name in details["id2label"].items()}
    special = {name: details[name] for name in ("bos_token_id", "pad_token_id")}
    return dataclasses.replace(
        known,
        vocab_size=typed(details["vocab_size"], int),
        eos_token_ids=list(map(token_id, details["eos_token_ids"])),
        bos_token_id=special["bos_token_id"] and typed(special["bos_token_id"], int),
        pad_token_id=special["pad_token_id"] and typed(special["pad_token_id"], int),
        labels=labels,
        num_labels=len(labels),
        default_sampling=typed(details["default_sampling_params"], dict),
    )


def server(told: _Object, settings: _Object) -> info.ServerInfo:
    with expecting_shape("/server_info"):
        version, pool_tokens = (
            field(settings, "version", ""),
            field(settings, "max_total_num_tokens", 0),
        )
    own = {name: value for name, value in settings.items() if name != "internal_states"}
    return reports.server("sglang", version, pool_tokens, own | told)


def load(told: _Object) -> info.Load:
    fields: _Object = {name: field(told, name, 0) for name in _COUNTS}
    fields |= {name: field(told, name, 0.0) for name in _RATES}
    fields |= {name: field(told, name, _Object()) or None for name in _SECTIONS}
    if (fields["disaggregation"] or {}).get("mode") == "null":  # A plain worker says this.
        fields["disaggregation"] = None
    total = fields["num_running_reqs"] + fields["num_waiting_reqs"]
    return info.Load(num_total_reqs=total, **fields)


def adapters(reply: _Object) -> list[info.LoraAdapter]:
    """An adapter is a model with a parent. Nothing tells whether it is pinned."""
    return [
        info.LoraAdapter(
            lora_id=name, lora_name=name, lora_path=field(card, "root", ""), pinned=False
        )
        for card in cards(reply)
        if card.get("parent") and (name := typed(card["id"], str))
    ]
