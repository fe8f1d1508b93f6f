"""Go's packages schedulertest and admin against the real server, which the Go fake must equal."""

import shutil
import sys
from pathlib import Path

import pytest

from sglang_ref_server.testing import Server
from tests.support.go_tests import run_real_server_tests

pytestmark = pytest.mark.thorough

COMMAND = {"SGLANG_REF_SERVER": str(Path(sys.executable).with_name("sglang-ref-server"))}


def test_the_fake_and_the_real_server_agree():
    output = run_real_server_tests("schedulertest", "-skip=^TestFixture", variables=COMMAND)
    assert "--- PASS: TestScenarios/real/" in output


def test_the_fake_and_the_real_server_start_and_end_alike():
    output = run_real_server_tests("schedulertest", "-run=^TestFixture", variables=COMMAND)
    assert "--- PASS: TestFixtureIsKilledRestartedAndStopped/real" in output


def test_admin_pauses_and_names_the_weights():
    output = run_real_server_tests("admin", "-run=^TestState", variables=COMMAND)
    assert "--- PASS: TestStateShowsPausesAndVersions" in output


@pytest.mark.thorough
def test_go_reads_routed_experts_and_dumps_their_record():
    output = run_real_server_tests("admin", "-run=^TestRoutedExperts", variables=COMMAND)
    assert "--- PASS: TestRoutedExpertsAndTheirRecord" in output


def test_admin_updates_from_a_folder_as_python_does(checkpoint, tmp_path):
    from safetensors.torch import load_file, save_file

    old = checkpoint("llama")
    new = shutil.copytree(old, tmp_path / "next")
    for file in new.glob("*.safetensors"):
        save_file({name: 2 * each for name, each in load_file(file).items()}, file)
    with Server(old, allowed_path=new, threads=1) as server:
        assert server.admin.update_weights_from_folder(new) == "1"
        checksum = server.admin.weights_checksum()
    given = {"OLD_CHECKPOINT": str(old), "NEXT_CHECKPOINT": str(new), "NEXT_CHECKSUM": checksum}
    output = run_real_server_tests("admin", "-run=^TestAFolder", variables=COMMAND | given)
    assert "--- PASS: TestAFolderReplacesTheWeights" in output
