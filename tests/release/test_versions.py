"""The wheel works at both ends of the declared ranges, with and without a C compiler."""

import functools
import os
import re
import shutil
import zipfile

import pytest
from packaging.version import Version

from tests.support import interpreters
from tests.support.installing import (
    CLIENT_TESTS,
    KERNELS,
    ROOT,
    UV,
    build_wheel,
    copy_repository,
    run,
)

# With cold caches, it downloads two versions of torch.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
PROJECT = (ROOT / "pyproject.toml").read_text()
OLDEST_MINOR = int(re.search(r'requires-python = ">=3\.(\d+)"', PROJECT)[1])
# The lowest grpcio has no wheels for the newest Python.
CASES = [
    ("oldest", "lowest-direct", "no-compiler", "sim"),
    ("oldest", "lowest-direct", "compiler", "tiny"),
    ("oldest", "highest", "compiler", "sim"),
    ("newest", "highest", "compiler", "tiny"),
    ("newest", "highest", "no-compiler", "tiny"),
]


@pytest.fixture(scope="module")
def pythons(tmp_path_factory):
    return {
        "oldest": interpreters.exactly(OLDEST_MINOR, tmp_path_factory.mktemp("oldest")),
        "newest": interpreters.newest(tmp_path_factory.mktemp("newest")),
    }


@pytest.fixture(scope="module")
def wheel(pythons, tmp_path_factory):
    """The oldest Python compiles the kernels, so the newest also tests their stable ABI."""

    @functools.cache
    def wheel(build):
        python, env = pythons["oldest"], None
        if build == "no-compiler":
            python, env = pythons["newest"], os.environ | {"CC": "false"}
        repository = copy_repository(tmp_path_factory.mktemp("repository"))
        path = build_wheel(repository, tmp_path_factory.mktemp("dist"), python, env)
        assert (KERNELS in zipfile.ZipFile(path).namelist()) == (build == "compiler")
        return path

    return wheel


@pytest.fixture
def install(pythons, wheel, tmp_path):
    def install(python, resolution, build, *extra):
        run(UV, "venv", "--quiet", "--python", pythons[python], tmp_path / "env")
        program = tmp_path / "env" / "bin" / "python"
        add = [UV, "pip", "install", "--quiet", "--python", program]
        # Named through the wheel, the requirements would not count as direct.
        run(*add, "--resolution", resolution, "-r", "pyproject.toml", *extra, cwd=ROOT)
        run(*add, wheel(build), "pytest", "pytest-timeout", "trustme")
        listed = run(UV, "pip", "freeze", "--quiet", "--python", program)
        print(run(program, "--version"), listed)
        if resolution == "lowest-direct":
            for name in ("grpcio", "protobuf"):
                declared = re.search(rf'"{name}>=(.*?)"', PROJECT)[1]
                assert Version(re.search(rf"(?m)^{name}==(.*)", listed)[1]) == Version(declared)
        return program

    yield install
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # With torch it has gigabytes.


@pytest.mark.parametrize(("python", "resolution", "build", "model"), CASES)
def test_the_client_and_the_server_work(install, tmp_path, python, resolution, build, model):
    torch = os.environ.get("TORCH", "torch").split()
    extra = ["--extra=sim"] if model == "sim" else ["--extra=server", *torch]
    program = install(python, resolution, build, *extra)
    shutil.copy(ROOT / "tests" / "support" / "installed_checks.py", tmp_path / "test_installed.py")
    env = os.environ | {"MODEL": model, "KERNELS": "yes" if build == "compiler" else "no"}
    run(program, "-m", "pytest", "-q", "test_installed.py", cwd=tmp_path, env=env)


@pytest.mark.parametrize(
    ("python", "resolution"), [("oldest", "lowest-direct"), ("newest", "highest")]
)
def test_the_client_alone_passes_its_tests(install, python, resolution):
    run(install(python, resolution, "no-compiler"), "-m", "pytest", *CLIENT_TESTS, cwd=ROOT)
