"""What SGLang's generation means, whether it is asked for over HTTP or in `sglang.api.v1`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..config import ServerConfig
from ..engine.events import Token, Update
from ..grammar import Kind
from ..worker import limits
from ..worker.errors import invalid
from ..worker.generation.params import SGLANG, Decode, Prefill, Semantics

DEFAULT_NEW_TOKENS = 128
CONSTRAINTS: Mapping[str, Kind] = {
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "ebnf_grammar",
    "structural_tag": "structural_tag",
}
BOOTSTRAP = ("bootstrap_host", "bootstrap_port", "bootstrap_room")
# These parameters have the worker's names, and lie in `sampling_params`.
SAMPLING_FIELDS = (
    *("n", "stream_interval", "temperature", "top_k", "top_p", "min_p", "logit_bias"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("max_new_tokens", "min_new_tokens", "stop", "stop_token_ids"),
)
FIELD_NAMES: Mapping[str, str] = {
    "request_id": "rid",
    "output_text": "text",
    "adapter": "lora_path",
    "cache_salt": "cache_salt, extra_key",
    "logit_processor": "custom_logit_processor",
    "logprobs": "top_logprobs_num, token_ids_logprob",
    "top_logprobs": "top_logprobs_num",
    "prompt_top_logprobs": "top_logprobs_num",
    "logprob_start": "logprob_start_len",
    "hidden_states": "return_hidden_states",
    "routed_experts": "return_routed_experts",
    "experts_from": "routed_experts_start_len",
}
SEMANTICS = replace(
    SGLANG,
    closes_schemas=True,
    schema_kind="sglang_json_schema",
    may_end_before_constraint=True,
    prompt_margin=6,
)
EXACT_SEMANTICS = replace(SEMANTICS, allows_empty_id=True, greedy_batch_skips_temperature=True)
_NO_TRANSFER = "2.2.2.2"  # SGLang marks warm-up and health requests with this host.


def semantics(config: ServerConfig) -> Semantics:
    return EXACT_SEMANTICS if config.exact_quirks else SEMANTICS


def logprobs_per_frame(*, with_text: bool) -> int:
    return limits.NAMED_LOGPROBS_PER_FRAME if with_text else limits.LOGPROBS_PER_FRAME


def cache_salt(salt: str, extra_key: str) -> str:
    """Two requests share the cache only if they agree in both fields."""
    is_plain = not extra_key and not salt.startswith("\0")
    return salt if is_plain else f"\0{len(extra_key)}:{extra_key}{salt}"


def transfer(
    config: ServerConfig, host: str | None, port: int | None, room: int | None, tp_size: int | None
) -> Prefill | Decode | None:
    """Both halves get the same request, so the worker's mode picks its role."""
    if tp_size not in (None, 1):
        raise invalid("decode_tp_size", f"must be 1, got {tp_size}")
    if not config.is_disaggregated or host == _NO_TRANSFER:
        return None
    if room is None:
        raise invalid("bootstrap_room", f"a {config.disaggregation_mode} worker needs it")
    if config.disaggregation_mode == "prefill":
        return Prefill(room=str(room), room_field="bootstrap_room", awaits_peer=True)
    return Decode(
        room=str(room),
        host=host or "",
        host_field="bootstrap_host",
        port=port or 0,
        port_field="bootstrap_port",
        scores_prompt=False,
    )


def scored_prompt(update: Update) -> Sequence[Token]:
    """Return the prompt from `logprob_start_len` on. The first token has no logprob."""
    prompt, start = update.request.prompt, update.request.score_prompt_from
    if start is None or start + len(update.prompt_scores) < len(prompt):
        return ()  # A decode worker leaves the prompt's scores to its peer.
    return (Token(prompt[start - 1]), *update.prompt_scores)


def version_spans(update: Update, length: int) -> list[tuple[str, int, int]]:
    """Return each weight version with the start and the end of its part of the output."""
    ends = [*(each.start for each in update.versions[1:]), length]
    return [(*each, end) for each, end in zip(update.versions, ends, strict=False)]


def ignored_stop(update: Update, output: Sequence[Token]) -> int:
    """Return the position, from 1, of the first stop token that `ignore_eos` passed, or else 0."""
    stops = update.request.stopping.banned_before_min
    return next((at for at, token in enumerate(output, 1) if token.token_id in stops), 0)
