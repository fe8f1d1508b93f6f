"""`make test-gpu` and `make bench-gpu` on a machine that has few packages and no built kernels."""

import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.paths import ROOT

_KERNELS = "sglang_ref_server.model.ops.native._kernels"


def listed_packages():
    page = (ROOT / "docs/internals/cuda.md").read_text()
    return re.search(r"(?m)^pip install (.*)", page.replace("\\\n", ""))[1].split()


def with_dependencies(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            for each in map(Requirement, requirements(name)):
                if not each.marker or each.marker.evaluate({"extra": ""}):
                    waiting.append(each.name)
    return found


def requirements(name):
    return [line for each in metadata.distributions(name=name) for line in each.requires or ()]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """Runs a module in a process that cannot import any other package, and nor can its children."""
    allowed = with_dependencies(listed_packages()) | {"sglang-scheduler"}
    owners = metadata.packages_distributions()
    blocked = [name for name in owners if allowed.isdisjoint(map(canonicalize_name, owners[name]))]
    blocked = sorted({*blocked, _KERNELS} - sys.stdlib_module_names - {"tests", "benchmarks"})
    assert {"llguidance", "jiter", "msgspec", "gguf", "grpc_health", "PIL"} <= set(blocked)
    folder = tmp_path_factory.mktemp("bare")
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({blocked}))\n"
    )
    paths = [folder, ROOT / "python/client", ROOT / "python/server"]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUDA_VISIBLE_DEVICES": ""}
    settings["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

    def run(*arguments, **more):
        command, environment = [sys.executable, "-m", *arguments], os.environ | settings | more
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    assert "None in sys.modules" in run("timeit", "-n1", "import jiter").stderr
    return run


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_gpu_tests_pass_with_the_cpu_standing_in(bare):
    result = bare("pytest", "-q", "-rs", "tests/gpu", TEST_DEVICE="cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) > 70


@pytest.mark.slow
def test_the_benchmark_runs(bare):
    result = bare("benchmarks.gpu", "--tiny", "--rounds", "1")
    assert result.returncode == 0, result.stderr
    assert "ops=torch" in result.stdout


@pytest.mark.thorough
def test_without_a_gpu_the_target_fails_and_other_runs_skip(bare):
    assert "TEST_DEVICE=cuda " in (ROOT / "Makefile").read_text().partition("\ntest-gpu:")[2]
    for device, status in (("cuda", 1), ("", 0)):
        result = bare("pytest", "-rs", "tests/gpu/test_triton_ops.py", TEST_DEVICE=device)
        assert result.returncode == status, result.stdout + result.stderr
        assert "sees no CUDA device" in result.stdout
