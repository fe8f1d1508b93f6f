"""Go's schedulertest.Start on a machine that has uv, but no server."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.go_tests import run_real_server_tests
from tests.support.installing import copy_repository, run

UV = shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_repository(tmp_path_factory.mktemp("source") / "a checkout")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """Variables for a PATH with uv and no server, and a stranger's later release of our name."""
    folder = tmp_path_factory.mktemp("machine")
    (folder / "uv").symlink_to(UV)
    with zipfile.ZipFile(folder / "sglang_scheduler-99-py3-none-any.whl", "w") as wheel:
        facts = "Name: sglang-scheduler\nVersion: 99\nProvides-Extra: sim\nProvides-Extra: server"
        wheel.writestr("sglang_scheduler-99.dist-info/METADATA", f"Metadata-Version: 2.1\n{facts}")
        wheel.writestr("sglang_scheduler-99.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        wheel.writestr("sglang_scheduler-99.dist-info/RECORD", "")
    others = (p for p in os.get_exec_path() if not Path(p, "sglang-ref-server").exists())
    return {
        # This skips the optional kernels, which are slow to compile and of no use to sim.
        "CFLAGS": "--no-such-option",
        "PATH": os.pathsep.join([str(folder), *others]),
        "PYTHONPATH": "",
        "SGLANG_REF_SERVER": "",
        "UV_FIND_LINKS": str(folder),
        "UV_PYTHON": os.path.realpath(sys.executable),
    }


def start_kill_and_restart(variables):
    test = "TestFixtureIsFoundByTheEnvironment"
    output = run_real_server_tests("schedulertest", f"-run={test}", variables=variables)
    assert f"--- PASS: {test}" in output
    return output


def test_a_folder_is_installed_again_once_it_is_edited(source, machine):
    variables = machine | {"SGLANG_REF_SERVER_FROM": str(source)}
    assert "ops:sim" in start_kill_and_restart(variables)
    file = source / "python/server/sglang_ref_server/sim/__init__.py"
    file.write_text(file.read_text().replace('"ops": "sim"', '"ops": "edited"'))
    assert "ops:edited" in start_kill_and_restart(variables)


def test_a_git_url_is_installed_as_it_was_committed(source, machine):
    variables = machine | {"SGLANG_REF_SERVER_FROM": source.as_uri()}
    assert "ops:sim" in start_kill_and_restart(variables)


def test_the_variable_may_be_a_command_of_uv(source, machine):
    command = (
        f"uv tool run --from 'sglang-scheduler[sim] @ git+{source.as_uri()}' sglang-ref-server"
    )
    assert "ops:sim" in start_kill_and_restart(machine | {"SGLANG_REF_SERVER": command})


@pytest.mark.parametrize("scheme", ["", "git+"])
def test_the_server_extra_takes_sim_from_the_same_source(source, machine, scheme):
    """That extra names our own package. This only resolves it, since torch is large."""
    wanted = f"sglang-scheduler[server] @ {scheme}{source.as_uri()}"
    command = [UV, "pip", "compile", "--quiet", "--no-annotate", "--no-header", "-"]
    pins = run(*command, input=wanted, env=os.environ | machine).splitlines()
    (ours,) = (pin for pin in pins if pin.startswith("sglang-scheduler"))
    assert ours.startswith(f"sglang-scheduler @ {scheme}file://")
    assert {"llguidance", "torch"} <= {pin.partition("==")[0] for pin in pins}
