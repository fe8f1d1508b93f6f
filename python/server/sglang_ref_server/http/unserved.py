"""The routes that SGLang 1.0.1 has and this server lacks."""

_PATHS = frozenset(
    (
        # These are other vendors' dialects, and SGLang's pages about itself.
        *("/", "/docs", "/redoc", "/openapi.json", "/invocations", "/vertex_generate"),
        *("/api/chat", "/api/generate", "/api/show", "/api/tags"),
        *("/v1/messages", "/v1/messages/count_tokens", "/v1/responses", "/v1/realtime"),
        *("/v1/audio/transcriptions", "/v1/classify", "/v1/decisions", "/v1/systemone"),
        # These control parts that this server does not have.
        *("/checkpoint/prepare", "/checkpoint/restore", "/checkpoint/status"),
        *("/configure_logging", "/set_trace_level", "/set_internal_state", "/freeze_gc"),
        *("/scale_elastic_ep", "/is_scaling_elastic_ep"),
        *("/init_weights_send_group_for_remote_instance", "/send_weights_to_remote_instance"),
        *("/get_remote_instance_transfer_engine_info", "/remote_instance_transfer_engine_info"),
        *("/unified-cache/external-linker", "/get_hicache_l3_cache_layout"),
        *("/plugin_weight_update", "/pd_role_switch"),
    )
)


def why_missing(path: str) -> str:
    path = "/v1/responses" if path.startswith("/v1/responses/") else path
    if path in _PATHS:
        return f"this stand-in for SGLang does not serve {path}"
    return "Not Found"
