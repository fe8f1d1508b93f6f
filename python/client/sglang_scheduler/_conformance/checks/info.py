"""Checks of what a server says about itself."""

import hashlib
import io
import json
import re
import zipfile

from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import Skipped, equal, expect

_SERVING = 1  # This is the status of a healthy service in grpc.health.v1.


def check_healthy(target: Target) -> None:
    health = target.adapter.health()
    expect(health.success, "HealthCheck", "healthy", f"unhealthy: {health.message}")


def check_standard_health_service(target: Target) -> None:
    for name in ("", *target.dialect.services):
        status = target.adapter.standard_health(name)
        expect(status == _SERVING, f"the status of service {name!r}", "1 (SERVING)", status)


def check_model_is_named(target: Target) -> None:
    expect(target.model.name, "the model's name or path", "some", "")


def check_input_limit_fits_the_context(target: Target) -> None:
    target.need_field("input_limit")
    limit, context = target.model.input_limit, target.model.context_length
    allowed = f"1 to {target.dialect.name_of('context_length')} ({context})"
    expect(0 < limit <= context, target.dialect.name_of("input_limit"), allowed, limit)


def check_special_tokens_are_real(target: Target) -> None:
    target.need_generation()
    target.need_field("eos_token_ids")
    ids, size = target.model.eos_token_ids, target.model.vocab_size
    holds = ids and all(0 <= each < size for each in ids)
    allowed = f"at least one id, each below {target.dialect.name_of('vocab_size')} ({size})"
    expect(holds, target.dialect.name_of("eos_token_ids"), allowed, ids)


def check_json_fields_parse(target: Target) -> None:
    if not target.model.json_fields:
        raise Skipped("the model's description has no field of JSON")
    for name, text in target.model.json_fields.items():
        try:
            value = json.loads(text or "{}")
        except (ValueError, RecursionError):
            value = None
        expect(isinstance(value, dict), name, "a JSON object, or nothing", text)


def check_server_state_is_filled(target: Target) -> None:
    target.need_field("uptime_s")
    state = target.adapter.server_info()
    expect(state.kind, target.dialect.name_of("kind"), "a name", state.kind)
    expect(state.uptime_s > 0, target.dialect.name_of("uptime_s"), "above 0", state.uptime_s)


def check_no_secrets_in_server_args(target: Target) -> None:
    target.need_field("settings")
    secret = re.compile(r"(^|_)(api_key|password|secret)$")
    settings = target.adapter.server_info().settings
    shown = [name for name, text in settings.items() if secret.search(name) and text.strip("*")]
    equal(f"the secrets that {target.dialect.name_of('settings')} shows", shown, [])


def check_loads_add_up(target: Target) -> None:
    loads, name_of = target.adapter.loads(), target.dialect.name_of
    expect(loads, "loads", "an entry for each rank", [])
    for load in loads:
        equal(name_of("total_requests"), load.total_requests, load.running + load.waiting)
        expect(0 <= load.token_usage <= 1, name_of("token_usage"), "0 to 1", load.token_usage)


def check_tokenizer_bundle_is_intact(target: Target) -> None:
    bundle = target.adapter.tokenizer_bundle()
    equal("the last piece's sha256", bundle.sha256, hashlib.sha256(bundle.data).hexdigest())
    expect(
        zipfile.is_zipfile(io.BytesIO(bundle.data)), "the bundle", "a ZIP file", bundle.data[:16]
    )
