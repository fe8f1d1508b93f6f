"""The lists of failures that ship with the package, and the stand-ins that must match them."""

import re

import pytest

from sglang_scheduler._conformance.known_failures import shipped_lists
from tests.client.conformance.proxy import proxy, put, replies
from tests.client.conformance.running import CHECKS, check, marked
from tests.support.paths import DOCS
from tests.support.servers import serve

RELEASE, LISTED = "vllm-0.35.0", "info/server-state-is-filled"
PROTOCOLS = {
    "sglang-0.5.3": "sglang-0.5.3rc2",
    "sglang-0.5.9": "sglang-0.5.6",
    "sglang-0.5.23": "sglang-smg",
    "sglang-1.0.1": "sglang-api-v1",
    "sglang-1.0.1-http": "sglang-http",
    "vllm-0.35.0": "vllm",
    "vllm-0.35.0-native": "vllm-native",
}


@pytest.fixture
def nameless(sim):
    with proxy(sim.address, replies("GetServerInfo", put(server_type=""))) as address:
        yield address


def causes(release):
    lines = shipped_lists()[release].decode().splitlines()
    return dict(map(str.strip, line.split("#", 1)) for line in lines if not line.startswith("#"))


@pytest.mark.interop
@pytest.mark.parametrize(
    "release", [name for name in shipped_lists() if not name.endswith("-http")]
)
def test_a_stand_in_with_exact_quirks_fails_what_its_engine_fails(release):
    # With a pause in each step, no request can end before the Abort that is meant for it.
    flags = {"protocol": PROTOCOLS[release], "context_length": 2048, "sim_decode_ms": 5}
    with serve("sim", exact_quirks=True, **flags) as server:
        options = ("--tolerance=0.001", "--flush-cache", f"--known-failures={release}")
        result = check(server.address, *options)
    assert result.exit_code == 0, result.output
    assert marked(result, "known") == causes(release).keys()


@pytest.mark.parametrize("release", shipped_lists())
def test_each_line_names_a_check_and_says_why(release):
    entries = causes(release)
    assert list(entries) == [name for name in CHECKS if name in entries]
    assert all(why.endswith(".") for why in entries.values())


def test_the_manual_links_to_each_list():
    manual = (DOCS / "guides" / "conformance.md").read_text()
    rows = re.findall(r"known_failures/(\S+)\.txt\) \| `(\S+)`", manual)
    assert dict(rows) == {release: PROTOCOLS[release] for release in shipped_lists()}


def test_a_release_is_taken_by_name_even_beside_a_folder_of_that_name(
    nameless, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / RELEASE).mkdir()
    result = check(nameless, "--only=info", "--known-failures", RELEASE)
    assert (result.exit_code, marked(result, "known")) == (0, {LISTED})


def test_a_file_of_that_name_wins(nameless, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / RELEASE).write_text("# Nothing fails.\n")
    result = check(nameless, "--only=info", "--known-failures", RELEASE)
    assert (result.exit_code, marked(result, "FAIL")) == (1, {LISTED})


@pytest.mark.parametrize("name", ["sglang-0.1", "", f"./{RELEASE}", "__init__.py"])
def test_an_unknown_name_is_answered_with_the_known_ones(nobody, name):
    result = check(nobody, "--known-failures", name)
    assert result.exit_code == 2
    assert f"'--known-failures': {name!r} is neither a file nor a known release" in result.stderr
    assert all(each in result.stderr for each in ("sglang-0.5.9", "sglang-0.5.23", RELEASE))
