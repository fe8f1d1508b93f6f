"""The server's settings, as the operator chose them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang_scheduler._timing_profile import Profile

SIM = "sim"
LOG_LEVELS = ("debug", "info", "warning", "error")
PROTOCOLS = (
    "sglang",
    "sglang-smg",
    "sglang-0.5.6",
    "sglang-0.5.3rc2",
    "sglang-0.5.3rc0",
    "sglang-api-v1",
    "vllm",
    "vllm-native",
)


class StartupError(Exception):
    """The server cannot start as asked. The message is one line for the operator."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerConfig:
    """One field for each flag of `cli`. None is unset, or derived from the model or machine."""

    model_path: str
    revision: str | None = None
    dry_run: bool = False
    host: str = "127.0.0.1"
    port: int = 30000
    http_port: int | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    tls_peer_ca: str | None = None
    api_key: str | None = field(default=None, repr=False)
    admin_api_key: str | None = field(default=None, repr=False)
    workers: int = 1
    protocol: str = "sglang"
    exact_quirks: bool = False
    incremental_streaming_output: bool = False
    device: str = "auto"
    dtype: str = "auto"
    ops: str = "auto"
    threads: int | None = None
    tokenizer_path: str | None = None
    skip_tokenizer_init: bool = False
    served_model_name: str | None = None
    context_length: int | None = None
    max_total_tokens: int | None = None
    max_mamba_cache_size: int | None = None
    max_running_requests: int = 256
    max_queued_requests: int = 4096
    chunked_prefill_size: int | None = None
    page_size: int = 16
    disable_radix_cache: bool = False
    disable_overlap_schedule: bool = False
    hicache_storage_backend: str | None = None
    hicache_storage_backend_extra_config: str | None = None
    hicache_write_policy: str = "write_through"
    speculative_algorithm: str | None = None
    speculative_num_draft_tokens: int = 11
    speculative_ngram_external_corpus_path: str | None = None
    speculative_ngram_external_corpus_max_tokens: int = 10_000_000
    speculative_ngram_external_sam_budget: int | None = None
    is_embedding: bool = False
    enable_return_routed_experts: bool = False
    expert_distribution_recorder_mode: str | None = None
    expert_distribution_recorder_buffer_size: int = 1000
    expert_distribution_recorder_dir: str | None = None
    lora_paths: tuple[str, ...] = ()
    max_loaded_loras: int = 16
    allowed_path: tuple[str, ...] = ()
    allow_remote_media: bool = False
    allow_remote_weights: bool = False
    logit_processor: tuple[str, ...] = ()
    reasoning_end: str = "</think>"
    enable_cache_report: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    disaggregation_mode: str = "null"
    disaggregation_bootstrap_port: int = 8998
    disaggregation_peers: tuple[str, ...] = ()
    disaggregation_timeout: float = 30.0
    sim_prefill_ms: float = 0.0
    sim_decode_ms: float = 0.0
    sim_profile: str | None = None
    step_times: "Profile | None" = field(default=None, repr=False)  # `cli` reads it from that file.
    sim_recurrent: bool = False
    sim_model: str | None = None
    sim_memory_gb: float | None = None
    script: str | None = None
    # With a recording, `model_path` is empty. So is `protocol`, unless it was named.
    replay: str | None = None
    replay_speed: float | None = None
    enable_admin: bool = False
    stop_on_stdin_close: bool = False
    enable_metrics: bool = False
    metrics_port: int = 30001
    random_seed: int | None = None
    log_level: str = "info"

    @property
    def model_name(self) -> str:
        """The path that callers are told of, which for sim may be a real model's."""
        return self.sim_model or self.model_path

    @property
    def is_disaggregated(self) -> bool:
        return self.disaggregation_mode != "null"

    @property
    def experts_flag(self) -> str:
        """A flag that is set and needs the routers' choices, or "" if there is none."""
        if self.enable_return_routed_experts:
            return "--enable-return-routed-experts"
        return "--expert-distribution-recorder-mode" * bool(self.expert_distribution_recorder_mode)
