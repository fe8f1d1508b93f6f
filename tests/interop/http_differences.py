"""Where our HTTP port differs from SGLang 1.0.1 on purpose, and which routes have no recording."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Difference:
    reason: str
    page: str  # This page has `words` under its heading "Differences from SGLang".
    words: str
    places: tuple[str, ...]  # Each is a glob of an exchange's name, a space, and a path in it.


HTTP, GENERATE = "reference/http.md", "reference/http-generate.md"
OPENAI, ADMIN = "reference/http-openai.md", "reference/http-admin.md"
_SEVERAL = ("prompts/n", "prompts/batch-with-n", "streams/n")

DELIBERATE = (
    Difference(
        "Most of it describes SGLang's kernels.",
        HTTP,
        "`embedding` has `enabled` and `task`",
        ("*model_info body.embedding.*",),
    ),
    Difference(
        "We keep no such totals.",
        HTTP,
        "It lacks those totals",
        tuple(
            f"information/loads body.loads.{name}"
            for name in ("total_*", "decode_moments", "recent_cache_hit_rate", "gpu_cache_*")
        ),
    ),
    Difference(
        "A sample can be found, and aborted, by the id that its caller knows.",
        GENERATE,
        "Ids with `n` above 1",
        tuple(f"{name} body.meta_info.id" for name in _SEVERAL),
    ),
    Difference(
        "SGLang sends itself a request to fill the cache, and counts that as a hit.",
        GENERATE,
        "`cached_tokens` with `n` above 1",
        (
            *(f"{name} body.meta_info.cached_tokens*" for name in _SEVERAL),
            "chat/n body.usage.prompt_tokens_details.cached_tokens",
            "completions/batch-of-ids-with-n body.usage.prompt_tokens_details.cached_tokens",
        ),
    ),
    Difference(
        "On SGLang a request's logprobs then depend on its neighbours in the batch.",
        GENERATE,
        "Logprobs at a temperature with `top_k` 1",
        ("sampling/top-k-of-one body.meta_info.output_token_logprobs",),
    ),
    Difference(
        "The worker matches only stop strings and ids.",
        GENERATE,
        "`stop_regex`",
        ("endings/regex status",),
    ),
    Difference(
        "A stream's deltas add up to the unstreamed reply.",
        OPENAI,
        "no whitespace from a call's markup",
        ("tools/stream body.delta.content",),
    ),
    Difference(
        "We read the rendered prompt, where SGLang guesses from the parser's name.",
        OPENAI,
        "A reply is a thought only if it or the prompt opens one",
        (
            "reasoning/never-opened body.choices.message.*",
            "reasoning/never-opened *.reasoning_tokens",
        ),
    ),
    Difference(
        "The count agrees with `reasoning_content`.",
        OPENAI,
        "`reasoning_tokens` counts any thought",
        ("reasoning/apart *.reasoning_tokens",),
    ),
    Difference(
        "Our server has an allowed path here, and SGLang on a CPU has no hierarchical cache.",
        "guides/disk-cache.md",
        "this server needs an `--allowed-path`",
        ("disk-cache/detach status", "disk-cache/clear status"),
    ),
    Difference(
        "Programs that were written for 0.5.23 use it.",
        "guides/sessions.md",
        "Served, as 0.5.23 did",
        ("sessions/replace status",),
    ),
)

_PICKLED = "We only refuse it, and SGLang would open or unpickle what the request names."
_NO_EXPERTS = (
    "The recorded models have no experts, and without a recorder SGLang's scheduler raises."
)
NOT_RECORDED = {
    "/start_expert_distribution_record": _NO_EXPERTS,
    "/stop_expert_distribution_record": _NO_EXPERTS,
    "/dump_expert_distribution_record": _NO_EXPERTS,
    "/release_memory_occupation": "It calls CUDA, which ends SGLang on a CPU.",
    "/resume_memory_occupation": "It needs a release first.",
    "/update_weights_from_ipc": _PICKLED,
    "/load_lora_adapter_from_tensors": _PICKLED,
}
