"""`--sim-profile`: the file, and the flags beside it."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from sglang_ref_server import app, logs
from sglang_ref_server.cli import main
from sglang_ref_server.worker import limits
from sglang_scheduler._timing_profile import Profile, Work
from tests.support.paths import DOCS

KEPT = Path(__file__).with_name("profile_version_1.json")


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Returns the config that the command would serve, or its complaint."""
    configs = []
    monkeypatch.setattr(app, "run", configs.append)
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr("os.environ", {})

    def start(content, *flags, model="sim"):
        path = tmp_path / "profile.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = ["--model-path", model, "--sim-profile", str(path), *map(str, flags)]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return result.output if result.exit_code else configs.pop()

    return start


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens_and_is_written_the_same(start, encoding):
    config = start(KEPT.read_text().encode(encoding))
    assert json.loads(config.step_times.to_json()) == json.loads(KEPT.read_text())
    assert (config.chunked_prefill_size, config.max_running_requests) == (64, 3)
    assert (config.max_total_tokens, config.disable_radix_cache) == (4096, True)


def test_the_guides_example_takes_as_long_as_it_says(start):
    (block,) = re.findall(r"(?s)```json\n(.*?)```", (DOCS / "guides" / "timing.md").read_text())
    assert start(block).step_times.step_ms(Work(32, attended_tokens=32_000)) == pytest.approx(14.4)


def test_null_is_unset_and_a_count_may_have_a_point(start):
    config = start('{"version": 1, "base_ms": null, "max_running_requests": 2.0}')
    assert config.step_times == Profile(max_running_requests=2)
    assert type(config.max_running_requests) is int and config.chunked_prefill_size is None


def test_a_flag_wins_over_the_file_even_with_its_default(start):
    config = start(KEPT.read_text(), "--max-running-requests", 256)
    assert (config.max_running_requests, config.chunked_prefill_size) == (256, 64)


@pytest.mark.parametrize("flag", ["--sim-decode-ms", "--sim-prefill-ms"])
def test_another_flag_for_the_time_is_refused(start, flag):
    assert f"--sim-profile and {flag} both set" in start(KEPT.read_text(), flag, 0)


def test_a_real_model_takes_no_profile(start):
    assert "'--sim-profile': needs --model-path sim" in start(KEPT.read_text(), model="tiny")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('"base_ms": -1', "base_ms must be a number from 0 to 10000, got -1"),
        ('"base_ms": NaN', "base_ms must be a number from 0 to 10000, got nan"),
        ('"base_ms": "20"', "base_ms must be a number from 0 to 10000, got '20'"),
        ('"min_ms": true', "min_ms must be a number from 0 to 10000, got True"),
        ('"jitter": 5', "jitter must be a number from 0 to 1, got 5"),
        ('"attended_token_ms": 1.5', "attended_token_ms must be a number from 0 to 1, got 1.5"),
        ('"prompt_pair_ms": 0.2', "prompt_pair_ms must be a number from 0 to 0.1, got 0.2"),
        ('"base": 1', "'base' is not a known key; did you mean base_ms?"),
        ('"chunked_prefill_size": 0', "chunked_prefill_size must be a whole number"),
        ('"max_running_requests": -1', "max_running_requests must be a whole number"),
        ('"max_total_tokens": 1.5', "max_total_tokens must be a whole number"),
        ('"disable_radix_cache": 1', "disable_radix_cache must be true or false"),
        ('"note": []', "note must be text"),
        ("base_ms: 1", "this is not JSON"),
    ],
)
def test_a_mistake_is_named_with_its_line(start, line, complaint):
    assert f"line 2: {complaint}" in start(f'{{"version": 1,\n{line}}}')


def test_a_file_of_another_kind_or_version_is_refused(start):
    assert "version must be 1, got 2" in start('{"version": 2, "new_ms": 1}')
    assert "it must be an object like" in start("[]")


def test_a_profile_may_have_the_most_bytes(start):
    assert start('{"version": 1}'.ljust(limits.PROFILE_BYTES)).step_times == Profile()
    assert "is larger than 1 MiB" in start('{"version": 1}'.ljust(limits.PROFILE_BYTES + 1))


def test_a_refused_setting_is_traced_to_the_file(start):
    said = start('{"version": 1, "max_total_tokens": 5}', "--dry-run")
    assert "less than one page of 16; --sim-profile sets max_total_tokens to 5" in said
    said = start('{"version": 1, "max_total_tokens": 5}', "--dry-run", "--max-total-tokens", 6)
    assert "less than one page" in said and "--sim-profile" not in said


def test_a_stated_memory_wins_over_the_files_pool(start):
    config = start(KEPT.read_text(), "--sim-model", "tiny", "--sim-memory-gb", 1)
    assert (config.max_total_tokens, config.max_running_requests) == (None, 3)
