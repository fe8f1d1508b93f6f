"""What users install, in environments of its own and away from the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from sglang_scheduler import SchedulerClient
from tests.support import user_project
from tests.support.go_tests import run_real_server_tests
from tests.support.hub import SMOLLM
from tests.support.installing import (
    CLIENT_TESTS,
    GO_MODULE,
    KERNELS,
    ROOT,
    UV,
    build_wheel,
    copy_repository,
    run,
)
from tests.support.recorded_engines import ENGINES
from tests.support.servers import spawn

pytestmark = pytest.mark.interop
MAIN_JOB = """
import sys
from sglang_scheduler import SchedulerClient

with SchedulerClient(sys.argv[1]) as client:
    options = {"n": 3, "max_new_tokens": 4, "temperature": 0, "top_logprobs": 2}
    result = client.generate("The capital of France is", **options)
print([(c.index, c.text.split()[0], len(c.logprobs[0].top)) for c in result.completions])
"""
GO_IMPORTS = ["context", "errors", "slices", "testing"] + [
    f"{GO_MODULE}/{package}" for package in ("admin", "scheduler", "schedulertest", "text")
]


def environment(folder, *requirements):
    run(UV, "venv", "--quiet", "--python", sys.executable, folder)
    run(UV, "pip", "install", "--python", folder / "bin" / "python", *requirements)
    return folder / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return copy_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build_wheel(repository, tmp_path_factory.mktemp("dist"))


def test_the_wheel_holds_every_file_of_both_packages(repository, wheel):
    tracked = run("git", "ls-files", "python", cwd=repository).split()
    expected = {name.split("/", 2)[2] for name in tracked if not name.endswith((".c", ".h"))}
    assert {"sglang_scheduler/py.typed", "sglang_ref_server/py.typed"} <= expected
    expected.add(KERNELS)
    assert expected <= set(zipfile.ZipFile(wheel).namelist())


def test_without_a_compiler_it_installs_and_serves_on_the_torch_ops(repository, tmp_path):
    options = ["--quiet", "--no-deps", "--no-cache", "--python", sys.executable]
    no_compiler = os.environ | {"CC": "false"}
    run(UV, "pip", "install", *options, "--target", tmp_path, repository, env=no_compiler)
    # -S keeps this checkout's editable install out of sight, but not its dependencies.
    path = os.pathsep.join([str(tmp_path), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-m", "sglang_ref_server", "--device", "cpu"]
    with spawn(
        "--model-path", "tiny", command=command, env=os.environ | {"PYTHONPATH": path}
    ) as server:
        assert server.facts["ops"] == "torch"
        with SchedulerClient(server.address) as client:
            result = client.generate([1, 2], max_new_tokens=3, ignore_eos=True)
        assert len(result.completions[0].token_ids) == 3


def test_the_client_alone_needs_no_torch_and_passes_its_tests(wheel, tmp_path):
    programs = environment(tmp_path, wheel, "pytest", "pytest-timeout", "tokenizers>=1")
    assert "torch" not in run(UV, "pip", "list", "--python", programs / "python")
    run(programs / "pytest", *CLIENT_TESTS, cwd=ROOT)
    server = subprocess.run(
        [programs / "sglang-ref-server", "--model-path", "tiny"], capture_output=True, text=True
    )
    assert server.returncode == 1 and " 'torch>=" in server.stderr
    project = user_project.write(tmp_path / "project", user_project.blocks("python")[0])
    report = user_project.run_pytest(project, python=programs / "python")
    assert "1 error" in report and "torch>=" not in report
    # The advice works as it is printed, away from any checkout.
    requirements = shlex.split(re.search("Run: pip install (.*)", report)[1])
    run(UV, "pip", "install", "--quiet", "--python", programs / "python", *requirements)
    assert "1 passed" in user_project.run_pytest(project, python=programs / "python")


@pytest.fixture(scope="module")
def sim_only(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sim")
    programs = environment(
        folder, f"sglang-scheduler[sim] @ {wheel.as_uri()}", "pytest", "pytest-timeout"
    )
    assert "torch" not in run(UV, "pip", "list", "--python", programs / "python")
    return programs


def test_a_project_with_only_the_sim_extra_runs_the_first_example(sim_only, tmp_path):
    project = user_project.write(tmp_path, user_project.blocks("python")[0])
    python = sim_only / "python"
    assert "1 passed" in user_project.run_pytest(project, python=python)
    run(UV, "pip", "install", "--quiet", "--python", python, "pytest-xdist")
    assert "2 passed" in user_project.run_pytest(project, "-n2", "--dist=each", python=python)


def test_a_go_project_runs_its_twin_against_that_server(sim_only, tmp_path):
    example = user_project.blocks("go")[0].replace("Fake(t)", "Start(t)")
    imports = "".join(f'import "{name}"\n' for name in GO_IMPORTS)
    (tmp_path / "it_test.go").write_text(f"package service\n{imports}{example}")
    source = ROOT / "bindings" / "golang"
    shutil.copy(source / "go.sum", tmp_path)
    run("go", "mod", "init", "example.com/service", cwd=tmp_path)
    edits = [f"-require={GO_MODULE}@v0.0.0", f"-replace={GO_MODULE}={source}"]
    run("go", "mod", "edit", *edits, cwd=tmp_path)
    env = os.environ | {"SGLANG_REF_SERVER": str(sim_only / "sglang-ref-server")}
    output = run("go", "test", "-mod=mod", "-vet=off", "-v", cwd=tmp_path, env=env)
    assert "--- PASS: TestRetriesACutStream" in output


def test_real_engines_traffic_replays_to_both_clients_without_torch(sim_only):
    """The two clients are held to the same outcomes, those of tests/recordings/cases.json."""
    test = "tests/client/test_recordings.py::test_the_command_replays_each_case"
    options = ["-q", "-p", "no:cacheprovider", "-m", "slow"]
    assert f"{len(ENGINES)} passed" in run(sim_only / "pytest", *options, test, cwd=ROOT)
    command = {"SGLANG_REF_SERVER": str(sim_only / "sglang-ref-server")}
    output = run_real_server_tests("scheduler", "-run=^TestRecordings", variables=command)
    assert [name for name in ENGINES if f"--- PASS: TestRecordings/{name} " not in output] == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_server_runs_the_main_job(request, source, tmp_path):
    if source == "wheel":
        location = request.getfixturevalue("wheel").as_uri()
    else:
        location = f"git+{request.getfixturevalue('repository').as_uri()}"
    torch = os.environ.get("TORCH", "torch").split()
    programs = environment(tmp_path / "env", f"sglang-scheduler[server] @ {location}", *torch)
    with spawn(
        "--model-path", SMOLLM, command=[programs / "sglang-ref-server"], cwd=tmp_path
    ) as server:
        output = run(programs / "python", "-c", MAIN_JOB, server.address, cwd=tmp_path)
    assert output == "[(0, 'Paris.', 2), (1, 'Paris.', 2), (2, 'Paris.', 2)]\n"
