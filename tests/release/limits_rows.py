"""What stands behind each row of docs/reference/limits.md. A new row needs an entry here.

A key is the start of a row. Its entry has the row's numbers in order, and then the tests at its
edge. A number is the name of a constant, which is in `worker/limits.py` unless a module is given.
It may be written out where a test uses that very number.
"""

from sglang_ref_server.config import ServerConfig

DEFAULTS = ServerConfig(model_path="sim")
SERVER = "sglang_ref_server."
LISTENER = "tests/server/rpc/test_listener.py::test_"
BODIES = "tests/server/http/test_bodies.py::test_"
WORKER = "tests/server/worker/"
QUEUE = WORKER + "test_queue_limits.py::test_"
DOWNLOADS = WORKER + "test_downloads.py::test_"
TOKENIZING = WORKER + "test_tokenizing.py::test_"
REQUEST = WORKER + "generation/test_request_limits.py::test_"
IMAGES = WORKER + "generation/test_image_limits.py::test_"
SCRIPT = WORKER + "scripting/test_script_limits.py::test_"
UPDATES = WORKER + "control/test_update_limits.py::test_"
STAGING = WORKER + "control/test_staging.py::test_"
SESSIONS = WORKER + "sessions/test_turns.py::test_"
SESSION_EDGE = SESSIONS + "the_limits_on_sessions_and_on_what_they_keep"
CORPUS_EDGE = WORKER + "control/test_corpora.py::test_the_limits_on_corpora"
GRAMMARS = "tests/server/grammar/test_limits.py::test_"
COMPILER = "tests/server/grammar/test_compiler.py::test_"
DISK = "tests/server/worker/disk/test_tier.py::test_"
CLIENT = "tests/client/text/test_stated_limits.py::test_"
GO_CHAT = "bindings/golang/chat/bounds_test.go::TestEachStatedLimitIsTheRealOne"
GENERATE = "tests/server/http/test_generate.py::test_"
REQUEST_EDGE = REQUEST + "a_request_at_the_limit_is_served_and_the_next_is_refused"
SMALL_MODEL = REQUEST + "the_pool_bounds_the_prompt_and_the_vocabulary_the_top_logprobs"
ADAPTER = REQUEST + "the_names_the_path_and_the_config_of_an_adapter"
GRAMMAR_EDGE = GRAMMARS + "a_limit_is_served_and_one_more_is_refused"
VLLM_NATIVE = "tests/server/rpc/vllm_native/test_inference.py::test_the_limits"
CHILD = "tests/server/test_child.py::test_running_out_of_memory_or_time_fails_only_that_call"

ROWS = {
    "A message, in": (
        ["MESSAGE_BYTES"],
        LISTENER + "a_request_may_fill_a_message",
        WORKER
        + "generation/test_validation.py::"
        + "test_a_reply_past_the_message_limit_is_not_mistaken_for_a_full_queue",
    ),
    "A call's headers": (
        ["HEADER_BYTES"],
        LISTENER + "headers_are_taken_up_to_the_limit_and_never_at_random",
    ),
    "An HTTP request's headers": (["HEADERS", "HEADER_BYTES"], BODIES + "headers_have_limits"),
    "A JSON body's values": (
        ["JSON_VALUES", "JSON_PARTS", "JSON_DEPTH"],
        BODIES + "the_size_of_a_json_value_has_limits",
    ),
    "The arrival of an HTTP body": (
        ["UPLOAD_SECONDS", "UPLOAD_SILENCE_SECONDS"],
        BODIES + "a_silent_caller_is_sent_away",
        BODIES + "a_body_may_fill_a_message_and_is_refused_before_it_ends",
    ),
    "An HTTP connection's wait": (
        ["IDLE_CONNECTION_SECONDS"],
        BODIES + "a_silent_caller_is_sent_away",
    ),
    "Texts in one call": (
        ["TOKENIZED_TEXTS"],
        "tests/server/http/test_information.py::test_a_batch_of_texts_has_a_limit",
    ),
    "A caller's pings": (
        ["CALLER_PING_SECONDS"],
        LISTENER + "a_caller_that_pings_too_often_is_sent_away",
    ),
    "A peer's silence": (
        ["PEER_SILENCE_SECONDS", "PEER_ANSWER_SECONDS"],
        LISTENER + "a_peer_that_vanishes_is_freed_and_one_that_is_slow_or_idle_is_not",
    ),
    "One field": (["FIELD_BYTES"], REQUEST_EDGE),
    "The prompt": ([], REQUEST_EDGE, SMALL_MODEL),
    "Requests that wait, parked": (
        [DEFAULTS.max_queued_requests],
        QUEUE + "the_queue_counts_a_request_once_whether_it_is_parked_or_waits",
        LISTENER + "a_burst_is_served_as_far_as_the_queue_goes_and_then_refused",
    ),
    "Requests that wait for": (
        [DEFAULTS.max_queued_requests + DEFAULTS.max_running_requests],
        QUEUE + "the_requests_that_wait_beside_the_engine_follow_the_live_settings",
    ),
    "Unread tokens": (
        ["UNREAD_TOKENS"],
        QUEUE + "a_stream_is_parked_once_its_samples_together_have_too_much_unread",
    ),
    "`request_id`": (["NAME_CHARS"], REQUEST_EDGE, ADAPTER),
    "`lora_path`": (["PATH_CHARS"], ADAPTER),
    "`n`": (["SAMPLES"], REQUEST_EDGE),
    "`top_logprobs_num`": (["TOP_LOGPROBS"], REQUEST_EDGE, SMALL_MODEL),
    "`token_ids_logprob`": (["REQUESTED_LOGPROBS"], REQUEST_EDGE),
    "Logprobs of all": (
        ["LOGPROBS_PER_SAMPLE", "LOGPROBS_PER_REQUEST"],
        REQUEST_EDGE,
        REQUEST + "a_sample_with_the_most_logprobs_arrives_whole",
    ),
    "`logit_bias`": ([], REQUEST_EDGE),
    "`stop`": (["STOP_STRINGS", "STOP_STRING_CHARS"], REQUEST_EDGE),
    "`sampling_seed`": (["SEED"], REQUEST_EDGE),
    "Samples of one HTTP request": (["BODY_SAMPLES"], GENERATE + "the_limits_of_one_body"),
    "Logprobs in one HTTP request": (
        ["BODY_LOGPROBS", "BODY_HIDDEN_VALUES"],
        GENERATE + "the_limits_of_one_body",
    ),
    "An unstreamed reply of": (
        ["BODY_REPLY_BYTES"],
        GENERATE + "a_reply_past_its_limit_is_an_error",
    ),
    "Hidden states": (["HIDDEN_VALUES"], REQUEST_EDGE),
    "Routed experts": (
        ["EXPERT_IDS"],
        "tests/server/experts/test_on_sim.py::test_the_limit_on_routed_experts",
    ),
    "One sample's complete": (
        ["MESSAGE_BYTES"],
        REQUEST + "whatever_is_accepted_fits_one_message",
        REQUEST + "logprobs_and_hidden_states_that_each_fit_are_refused_together",
    ),
    "A constraint; the": (["GRAMMAR_CHARS"], GRAMMAR_EDGE, TOKENIZING + "the_length_of_a_pair"),
    "A schema's objects": ([20_000], GRAMMAR_EDGE),
    "A schema's optional": ([1000], GRAMMAR_EDGE),
    "Ways to begin": ([2000], GRAMMAR_EDGE),
    "Alternatives in": ([2000], GRAMMAR_EDGE),
    "Characters in the": ([3000], GRAMMAR_EDGE),
    "Subschemas": ([50_000], GRAMMARS + "subschemas_are_counted_as_they_combine"),
    "Nesting of a schema": ([127, 250, 26], GRAMMAR_EDGE),
    "Compiling a": (
        [SERVER + "grammar.compiler:_SECONDS", SERVER + "grammar.child_main:MEMORY_BYTES"],
        COMPILER + "a_compile_that_takes_too_long_is_refused_and_stopped",
        COMPILER + "a_compile_that_runs_out_of_memory_fails_alone",
    ),
    "The samples' copies": (
        [SERVER + "grammar.child_main:COPIES_BYTES"],
        GRAMMARS + "the_samples_copies_of_a_heavy_grammar_are_counted_first",
    ),
    "Heavy constraints": (
        [SERVER + "grammar.compiler:_HOSTED_BYTES"],
        COMPILER + "hosts_are_bounded_and_end_with_their_last_use",
    ),
    "The cache of compiled": (
        [SERVER + "grammar.cache:_MOST_GRAMMARS", SERVER + "grammar.cache:_MOST_BYTES"],
        COMPILER + "the_cache_keeps_the_latest_that_fit",
    ),
    "A constraint's work": (
        [SERVER + "grammar.matcher:_MASK_CPU_S", 16_384],
        WORKER
        + "generation/test_constraints.py::test_a_constraint_that_is_too_slow_fails_its_request",
    ),
    "Lexer states": (
        [SERVER + "grammar.matcher:_LEXER_STATES"],
        GRAMMARS + "a_sample_that_runs_out_of_lexer_states_is_told_so",
    ),
    "A prompt sent as text": ([4_000_000], TOKENIZING + "the_length_of_a_prompt"),
    "Tokenizing one": ([SERVER + "child:CPU_SECONDS"], CHILD),
    "`custom_params`": (
        ["CUSTOM_PARAMS_BYTES"],
        REQUEST_EDGE,
        REQUEST + "the_limits_of_vllm",
        ADAPTER,
    ),
    "Nesting of `custom_params`": (["CUSTOM_PARAMS_DEPTH"], REQUEST_EDGE),
    "Image files or": ([64], IMAGES + "the_count_and_the_shape_of_images"),
    "One image file": (
        [32 << 20, 64_000_000, 200, 1, "IMAGE_FETCH_SECONDS"],
        IMAGES + "the_bytes_of_an_image_in_each_form",
        IMAGES + "the_pixels_of_an_image",
        IMAGES + "the_count_and_the_shape_of_images",
        DOWNLOADS + "the_time_limit_covers_every_part_of_a_download",
    ),
    "Tokens of one preprocessed image": (
        [SERVER + "model.hf.images.gemma4:MOST_TOKENS"],
        "tests/server/model/hf/test_gemma_and_llama_images.py::test_"
        "gemma_4_takes_no_larger_image_than_its_processor_can_make",
    ),
    "Decoding and preprocessing": (
        [SERVER + "child:CPU_SECONDS", SERVER + "model.hf.images.encoder:_CHILD_BYTES"],
        CHILD,
    ),
    "Image downloads": (
        [32, 8],
        IMAGES + "downloads_from_all_sites_together_are_limited",
        IMAGES + "a_slow_site_keeps_no_other_waiting_and_is_left_with_its_callers",
    ),
    "A weight version": ([128], UPDATES + "a_version"),
    "The `weight-versions`": (
        ["VERSIONS_TRAILER_CHARS"],
        "tests/server/rpc/test_caller.py::test_the_trailer_lists_every_version_that_fits",
    ),
    "An uploaded adapter": ([4096 << 20], UPDATES + "an_adapters_size_is_judged_by_its_header"),
    "Tensors in an": (
        [32_768],
        UPDATES + "an_adapters_size_is_judged_by_its_header",
        UPDATES + "the_number_of_urls",
        UPDATES + "groups_and_their_tensors",
    ),
    "A safetensors header": ([16 << 20], UPDATES + "a_header"),
    "An upload |": (
        ["UPLOAD_SECONDS", "UPLOAD_SILENCE_SECONDS"],
        STAGING + "an_upload_that_is_never_silent_still_ends",
        WORKER + "control/test_updates.py::test_a_silent_upload_gives_way",
    ),
    "While another update": (
        ["PACE_SECONDS", "PACE_BYTES"],
        STAGING + "an_upload_that_trickles_keeps_no_other_out",
        STAGING + "a_download_that_stalls_gives_way_and_its_connection_is_closed",
    ),
    "Matching one regex": (
        [SERVER + "model.lora_patterns:_MOST_SECONDS"],
        UPDATES + "an_adapters_patterns",
    ),
    "A profile": (
        [SERVER + "model.profiler:_MOST_SECONDS", SERVER + "model.profiler:_MOST_BYTES"],
        "tests/server/model/test_profiler.py::test_it_stops_by_itself_at_its_size_and_when_idle_past_its_time",
    ),
    "One URL": (
        ["WEIGHTS_FETCH_SECONDS", SERVER + "worker.downloads:_SILENCE_SECONDS"],
        UPDATES + "the_time_of_a_url",
        DOWNLOADS + "a_download_ends_when_its_site_falls_silent",
    ),
    "Joined groups": ([16], UPDATES + "groups_and_their_tensors"),
    "Values that": (
        ["WEIGHT_VALUES"],
        "tests/server/http/test_admin_weights.py::test_a_weights_first_rows_are_read_up_to_a_limit",
    ),
    "A timing profile": (
        ["PROFILE_BYTES"],
        "tests/server/sim/test_profile_file.py::test_a_profile_may_have_the_most_bytes",
    ),
    "A script": (
        ["SCRIPT_BYTES", "RULES"],
        SCRIPT + "a_script_may_have_the_most_bytes",
        SCRIPT + "a_script_may_have_the_most_rules",
        SCRIPT + "a_script_file_has_the_same_limits",
    ),
    "A rule's `prompt_regex`": (
        ["sglang_scheduler.script:_PATTERN_BYTES", "PATTERN_MEMORY_BYTES", "PATTERN_INSTRUCTIONS"],
        SCRIPT + "patterns_are_bounded_in_length_alone_and_together",
    ),
    "Nesting of a rule's": (
        ["sglang_scheduler.script:_ARGUMENTS_DEPTH"],
        SCRIPT + "a_calls_arguments_may_be_nested_to_the_limit",
    ),
    "The journal": (
        ["JOURNAL_BYTES", "JOURNAL_CALLS"],
        SCRIPT + "the_journal_drops_its_oldest_call_past_its_bytes",
        SCRIPT + "the_journal_drops_its_oldest_call_past_its_count",
    ),
    "One read of": (
        ["JOURNAL_REPLY_BYTES"],
        SCRIPT + "a_read_leaves_out_the_oldest_messages_that_do_not_fit",
    ),
    "A message that the journal": (
        ["JOURNAL_CALL_BYTES"],
        SCRIPT + "the_journal_keeps_a_message_whole_up_to_the_limit",
    ),
    "Under `--replay`": (
        ["MESSAGE_BYTES"],
        "tests/server/rpc/replay/test_matching.py::"
        "test_an_upload_is_matched_whole_within_the_limit_of_one_message",
    ),
    "Under `--protocol vllm`": ([20, 4, 128], REQUEST + "the_limits_of_vllm", VLLM_NATIVE),
    "`vllm-native`": (
        [128, "BANNED_TOKENS", "CUSTOM_PARAMS_BYTES", "LOGPROBS_PER_FRAME"],
        VLLM_NATIVE,
        VLLM_NATIVE + "_of_a_reply",
    ),
    "Under `--protocol sglang-api-v1`": (
        [
            "SAMPLES",
            "FIELD_BYTES",
            "LOGPROBS_PER_FRAME",
            "NAMED_LOGPROBS_PER_FRAME",
            "DETOKENIZED_IDS",
        ],
        "tests/server/rpc/sglang_api/test_requests.py::"
        + "test_the_limits_of_a_batch_a_frame_and_detokenize",
    ),
    "Open sessions": (["SESSIONS"], SESSION_EDGE),
    "One [session]": (["SESSION_TURNS", "SESSION_BYTES", "ALL_SESSIONS_BYTES"], SESSION_EDGE),
    "A session's `timeout`": (
        ["SESSION_IDLE_SECONDS", "SESSION_DEFAULT_IDLE_SECONDS"],
        SESSIONS + "only_an_idle_session_times_out",
    ),
    "Corpora for": (
        ["CORPORA", DEFAULTS.speculative_ngram_external_corpus_max_tokens],
        CORPUS_EDGE,
    ),
    "A corpus file": (["CORPUS_FILE_BYTES", "FIELD_BYTES", "TEXT_CHARS"], CORPUS_EDGE),
    "[The cache on disk]": (["DISK_CONFIG_CHARS"], DISK + "the_length_of_the_config"),
    "Pages that wait to be written": (
        ["DISK_PENDING_BYTES", "DISK_SAVE_SECONDS"],
        DISK + "pending_pages_and_the_last_save_are_bounded",
    ),
    "Pages read from disk": (
        ["DISK_LOADED_BYTES", "DISK_READ_SECONDS"],
        DISK + "a_request_reads_no_more_than_the_limit",
        DISK + "a_disk_that_hangs_holds_up_one_request_for_the_limit",
    ),
    "KV event history": (
        ["KV_EVENT_HISTORY"],
        WORKER
        + "telemetry/test_observability.py::"
        + "test_a_subscriber_gets_a_snapshot_only_beyond_the_history",
    ),
    "Client: over HTTP": (
        ["sglang_scheduler._wire.rpc:MAX_MESSAGE_BYTES"],
        "tests/client/test_http_transport.py::test_a_reply_or_an_event_has_a_limit",
    ),
    "`record`: a message": (
        ["sglang_scheduler._recording.upstream:MESSAGE_BYTES"],
        "tests/client/recording/test_proxy.py::test_the_limit_on_a_message",
    ),
    "`record`: what is stored": (
        [
            f"sglang_scheduler._recording.recorder:{name}"
            for name in ("MAX_CALL_BYTES", "PART_BYTES")
        ],
        "tests/client/recording/test_proxy.py::test_the_limit_on_one_call",
        "tests/client/recording/test_proxy.py::test_a_huge_upload_takes_little_memory",
    ),
    "Client: a tokenizer archive": (
        [200 << 20, 50, 500 << 20],
        CLIENT + "the_size_of_an_archive",
        CLIENT + "the_entries_of_an_archive",
        CLIENT + "the_unpacked_size_of_an_archive",
        "tests/client/text/test_template_limits.py::test_a_path_that_leaves_the_archive_is_refused",
        "tests/client/test_tokenizer_choice.py::test_a_damaged_archive_is_refused",
        "bindings/golang/tokenizer/limits_test.go::TestEachStatedLimitOfAnArchiveIsTheRealOne",
    ),
    "Client: a checkpoint's": ([32, 2000], CLIENT + "the_size_of_a_response_template"),
    "Client: a chat template's": ([256 << 10], CLIENT + "the_source_of_a_template", GO_CHAT),
    "Client: a rendered chat": (
        [33_554_432, 32],
        CLIENT + "a_rendered_chat",
        CLIENT + "a_value_on_the_way",
        CLIENT + "all_values_together",
        GO_CHAT,
    ),
    "Client: a template's `range`": ([100_000], CLIENT + "a_range", GO_CHAT),
    "Client: rendering a template in Python": (
        [5, 8192],
        CLIENT + "the_time_of_a_rendering",
        CLIENT + "the_bits_of_an_integer",
        CLIENT + "the_depth_of_recursion",
    ),
    "Client: rendering a template [in Go]": ([5_000_000, 200, 4096, 64], GO_CHAT),
}
