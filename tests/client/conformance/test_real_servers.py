"""`check` on servers that are right, and on stand-ins with their engines' known quirks."""

import pytest

from tests.client.conformance.running import CHECKS, EVERYTHING, NATIVE_ONLY, check, marked
from tests.support.hub import SMOLLM
from tests.support.servers import serve

pytestmark = pytest.mark.thorough

PINGS = "transport/keepalive-pings-are-allowed"
EMBED = {name for name in CHECKS if name.startswith("embed/")}

SGLANG_QUIRKS = {
    "stream/complete-holds-the-whole-sample",
    "parallel/unstreamed-samples-are-indexed",
    "abort/unknown-id-is-no-success",
}
OLD_QUIRKS = SGLANG_QUIRKS | {
    "stream/every-token-is-in-a-chunk",
    "stops/token-outranks-the-limit",
    "validation/status-is-invalid-argument",
    "constraints/dangling-reference-is-refused",
    "constraints/bad-regex-is-refused",
}
QUIRKS = {
    "sglang-smg": SGLANG_QUIRKS | {"info/special-tokens-are-real"},
    "sglang-0.5.6": OLD_QUIRKS
    | {
        "info/special-tokens-are-real",
        "limits/long-prompt-is-refused",
        "limits/refusal-gives-the-length",
    },
    # It has no GetModelInfo, so the checks that need its limit are skipped.
    "sglang-0.5.3rc2": OLD_QUIRKS
    | {
        "sampling/temperature-zero-is-greedy",
        "limits/zero-is-not-unset",
        "scoring/needs-no-output",
    },
    # It has no logprobs and one sample, so most checks are skipped.
    "sglang-0.5.3rc0": {
        "stream/every-token-is-in-a-chunk",
        "sampling/logit-bias",
        "limits/reason-is-length",
        "limits/zero-is-not-unset",
        "validation/status-is-invalid-argument",
        "constraints/dangling-reference-is-refused",
        "constraints/bad-regex-is-refused",
    },
    "vllm": {
        "stream/complete-holds-the-whole-sample",
        "usage/streamed-complete-has-the-total",
        "logprobs/top-rows-hold-the-best",
        "info/server-state-is-filled",
    },
}


OF_WHOLE_FRAMES = {"stream/complete-holds-the-whole-sample", "stream/cumulative-frames-only-grow"}
_ON_BOTH = {
    *EMBED,
    PINGS,
    *("info/input-limit-fits-the-context", "info/special-tokens-are-real"),
    *("info/server-state-is-filled", "info/no-secrets-in-server-args"),
    *("info/loads-add-up", "info/tokenizer-bundle-is-intact"),
    *("parallel/streamed-samples-each-complete", "parallel/unstreamed-samples-are-indexed"),
    *("parallel/chunks-belong-to-open-samples", "parallel/samples-end-independently"),
    *("parallel/samples-differ", "usage/completion-tokens-are-per-sample"),
    *("sampling/zeros-mean-defaults", "sampling/seeded-samples-differ"),
    *("validation/empty-request-id", "constraints/hold-for-every-sample"),
    *("cache/flush-empties-it", "cache/flush-is-refused-while-busy", "abort/ends-every-sample"),
    *("abort/cancel-frees-the-work", "abort/deadline-frees-the-work"),
}
NATIVE_SKIPS = {
    "sglang-api-v1": _ON_BOTH,
    "vllm-native": {
        *(_ON_BOTH | OF_WHOLE_FRAMES),
        *("info/healthy", "info/json-fields-parse", "stream/request-id-is-echoed"),
        *("scoring/starts-where-asked", "scoring/needs-no-output", "limits/zero-is-not-unset"),
        *("sampling/frequency-penalty", "sampling/presence-penalty", "text/detokenize"),
        *("batch/items-answer-as-they-do-alone", "batch/bad-item-harms-no-other"),
    },
}


def passes(server, *arguments):
    result = check(server.address, *arguments)
    assert result.exit_code == 0, result.output
    return marked(result, "pass")


@pytest.mark.parametrize("model", ["sim", "tiny"])
def test_a_generating_model_passes_all_that_applies(model):
    with serve(model, context_length=2048) as server:
        assert passes(server, *EVERYTHING) == CHECKS.keys() - EMBED - NATIVE_ONLY - {PINGS}


def skipped(server, *arguments):
    result = check(server.address, *arguments)
    assert result.exit_code == 0, result.output
    return marked(result, "skip")


@pytest.mark.parametrize("protocol", NATIVE_SKIPS)
def test_a_native_service_passes_all_that_it_has(protocol, native):
    assert skipped(native[protocol], *EVERYTHING) == NATIVE_SKIPS[protocol]


def test_frames_may_be_deltas_if_the_server_says_so():
    with serve("sim", protocol="sglang-api-v1", incremental_streaming_output=True) as server:
        topics = (f"--only={topic}" for topic in ("stream", "scoring", "text", "batch"))
        assert skipped(server, *topics) == OF_WHOLE_FRAMES


def test_a_seed_waits_for_a_flag_where_it_may_crash_an_engine(native):
    result = check(native["sglang-api-v1"].address, "--only=sampling/seeds-differ")
    assert "it needs --risky: sampling_seed" in result.stdout


def test_an_embedding_model_passes(embedder):
    assert passes(embedder, *EVERYTHING) >= EMBED


@pytest.mark.parametrize("protocol", QUIRKS)
def test_a_stand_in_fails_exactly_its_engines_quirks(protocol):
    with serve("sim", protocol=protocol, context_length=2048) as server:
        result = check(server.address, *EVERYTHING)
    assert marked(result, "FAIL") == QUIRKS[protocol], result.output
    assert f"(protocol {protocol})" in result.stdout
    assert result.exit_code == 1


@pytest.mark.parametrize("protocol", QUIRKS)
def test_embed_passes_in_each_layout(protocol):
    with serve(protocol=protocol, is_embedding=True) as server:
        assert len(passes(server, "--only", "embed", "--risky")) >= 6


def test_the_temperature_rule_holds_on_vllm_whichever_token_is_drawn():
    """tiny's tokens are all about as likely, so most draws fall outside a row of twenty."""
    name = "logprobs/temperature-rule"
    with serve(protocol="vllm", random_seed=0) as server:
        for _ in range(8):
            assert passes(server, "--only", name, "--tolerance", "0.001") == {name}


def test_a_server_without_a_tokenizer_has_its_text_checks_skipped():
    with serve("sim", skip_tokenizer_init=True) as server:
        passed = passes(server, "--only", "stops", "--only", "constraints")
    assert "stops/token-id" in passed
    assert not passed & {"stops/string-across-tokens", "constraints/regex"}


def test_input_that_may_crash_an_engine_waits_for_a_flag():
    with serve("sim", protocol="sglang-smg") as server:
        result = check(server.address, "--only", "validation/token-outside-the-vocabulary")
    assert "it needs --risky" in result.stdout


@pytest.mark.slow
def test_smollm_passes():
    with serve(SMOLLM) as server:
        assert len(passes(server, *EVERYTHING)) == len(CHECKS) - len(EMBED | NATIVE_ONLY) - 3


@pytest.mark.slow
def test_pings_are_allowed(sim):
    assert passes(sim, "--slow", "--only", PINGS) == {PINGS}
