"""Refuses flags that make no sense together, or that would have no effect."""

import math
from typing import Any

import click

from .config import SIM, ServerConfig

_DEFAULTS = ServerConfig(model_path="")
_WITH_REPLAY = (
    *("replay", "replay_speed", "protocol", "host", "port", "workers", "log_level"),
    *("tls_cert", "tls_key", "tls_client_ca", "api_key", "admin_api_key"),
    *("enable_admin", "stop_on_stdin_close"),
)


def checked_config(flags: dict[str, Any]) -> ServerConfig:
    config = ServerConfig(**flags | _source_of_answers(flags))
    if config.chunked_prefill_size == 0:
        raise click.BadParameter("must be positive, or -1", param_hint="'--chunked-prefill-size'")
    if config.expert_distribution_recorder_buffer_size == 0:
        hint = "'--expert-distribution-recorder-buffer-size'"
        raise click.BadParameter("must be positive, or -1", param_hint=hint)
    if not config.reasoning_end:
        raise click.BadParameter("must not be empty", param_hint="'--reasoning-end'")
    if config.metrics_port != _DEFAULTS.metrics_port and not config.enable_metrics:
        raise click.BadParameter("needs --enable-metrics", param_hint="'--metrics-port'")
    if config.exact_quirks and config.protocol == _DEFAULTS.protocol:
        problem = f"needs a --protocol other than {config.protocol}, which stands in for no engine"
        raise click.BadParameter(problem, param_hint="'--exact-quirks'")
    repeats_chunks = config.protocol == "sglang-api-v1" or config.http_port is not None
    if config.incremental_streaming_output and not repeats_chunks:
        problem = "needs --protocol sglang-api-v1 or --http-port; the others never repeat a chunk"
        raise click.BadParameter(problem, param_hint="'--incremental-streaming-output'")
    if config.hicache_storage_backend_extra_config and not config.hicache_storage_backend:
        hint = "'--hicache-storage-backend-extra-config'"
        raise click.BadParameter("needs --hicache-storage-backend", param_hint=hint)
    if config.enable_cache_report and config.http_port is None:
        raise click.BadParameter("needs --http-port", param_hint="'--enable-cache-report'")
    has_chats = config.http_port is not None or config.enable_admin or config.script
    for name in ("tool-call-parser", "reasoning-parser"):
        if flags[name.replace("-", "_")] and not has_chats:
            problem = "needs --http-port, or rules by --enable-admin or --script"
            raise click.BadParameter(problem, param_hint=f"'--{name}'")
    if config.sim_model == "":
        raise click.BadParameter("must not be empty", param_hint="'--sim-model'")
    if config.sim_memory_gb and not config.sim_model:
        raise click.BadParameter("needs --sim-model", param_hint="'--sim-memory-gb'")
    is_sim = config.model_path == SIM
    source_of = click.get_current_context().get_parameter_source
    for name, value in flags.items():
        flag = f"'--{name.replace('_', '-')}'"
        if isinstance(value, float) and math.isnan(value):  # NaN passes click's range checks.
            raise click.BadParameter("must be a number", param_hint=flag)
        is_set = value != getattr(_DEFAULTS, name)
        if name.startswith("speculative_ngram_") and is_set and not config.speculative_algorithm:
            raise click.BadParameter("needs --speculative-algorithm NGRAM", param_hint=flag)
        # A variable in the environment may be meant for another server.
        is_typed = is_set and source_of(name) is not click.core.ParameterSource.ENVIRONMENT
        if name.startswith("expert_") and is_typed and not config.expert_distribution_recorder_mode:
            raise click.BadParameter("needs --expert-distribution-recorder-mode", param_hint=flag)
        if name.startswith("sim_") and value and not is_sim:
            raise click.BadParameter("needs --model-path sim", param_hint=flag)
    return config


def _source_of_answers(flags: dict[str, Any]) -> dict[str, Any]:
    """Check that there is a model or a recording. Return the fields that a recording empties."""
    if flags["replay"] is None:
        if flags["replay_speed"] is not None:
            raise click.BadParameter("needs --replay", param_hint="'--replay-speed'")
        if flags["model_path"] is None:
            raise click.UsageError("Missing option '--model-path', or '--replay' for a recording.")
        return {}
    source_of = click.get_current_context().get_parameter_source
    typed = [name for name in flags if source_of(name) is click.core.ParameterSource.COMMANDLINE]
    if refused := [f"--{name.replace('_', '-')}" for name in typed if name not in _WITH_REPLAY]:
        problem = "--replay only repeats what was recorded over gRPC, so it cannot take"
        raise click.UsageError(f"{problem} {', '.join(refused)}")
    return {"model_path": "", "protocol": flags["protocol"] * ("protocol" in typed)}
