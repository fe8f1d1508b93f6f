"""compile.sh, run on a copy of the repository. Only the slow tests need its generators."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.paths import ROOT

PYTHON_STUBS = "python/client/sglang_scheduler/proto"
GO_STUBS = "bindings/golang/gen"


@pytest.fixture
def copy(tmp_path: Path) -> Path:
    for folder in ("proto", "scripts", "bindings", PYTHON_STUBS):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "compile.sh", tmp_path)
    return tmp_path


def run(copy: Path, *arguments: str, **env: str) -> subprocess.CompletedProcess[str]:
    cache = os.environ.get("COMPILE_CACHE", str(ROOT / "build/generators"))
    return subprocess.run(
        [copy / "compile.sh", *arguments],
        env={**os.environ, "COMPILE_CACHE": cache, **env},
        capture_output=True,
        text=True,
    )


def replace(path: Path, old: str, new: str) -> None:
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def test_an_unknown_argument_prints_the_usage(copy):
    process = run(copy, "--chek")
    assert process.returncode == 2
    assert process.stderr == "compile.sh: usage: ./compile.sh [--check]\n"


@pytest.mark.parametrize(("has_go", "need"), [(False, "Go"), (True, "Python 3.10 to 3.12")])
def test_a_missing_tool_is_one_line_and_status_3(copy, has_go, need):
    tools = copy / "bin"
    tools.mkdir()
    for name in ("bash", "cat", "dirname", "sed"):
        (tools / name).symlink_to(shutil.which(name))
    if has_go:
        (tools / "go").symlink_to(shutil.which("true"))
    process = run(
        copy, "--check", PATH=str(tools), HOME=str(copy), COMPILE_CACHE=str(copy / "cache")
    )
    assert process.returncode == 3
    [line] = process.stderr.splitlines()
    assert f"needs {need}," in line


@pytest.mark.slow
def test_check_fails_on_a_changed_schema_until_the_stubs_are_regenerated(copy):
    assert run(copy, "--check").returncode == 0
    replace(copy / "proto/common.proto", "// A disk.", "// A spinning disk.")
    stubs = [copy / GO_STUBS / "sglang/common.pb.go", copy / PYTHON_STUBS / "sglang/common_pb2.pyi"]

    process = run(copy, "--check")
    assert process.returncode == 1
    for stub in stubs:
        assert stub.name in process.stderr
        assert b"A spinning disk." not in stub.read_bytes()

    assert run(copy).returncode == 0
    assert all(b"A spinning disk." in stub.read_bytes() for stub in stubs)
    assert run(copy, "--check").returncode == 0


@pytest.mark.slow
def test_check_names_edited_missing_and_stray_stubs(copy):
    replace(copy / PYTHON_STUBS / "sglang/sglang_scheduler_pb2_grpc.py", "/Abort", "/Halt")
    (copy / GO_STUBS / "sglang/reflection.go").unlink()
    (copy / GO_STUBS / "stray.go").touch()

    process = run(copy, "--check")
    assert process.returncode == 1
    for name in ("sglang_scheduler_pb2_grpc.py", "reflection.go", "stray.go"):
        assert name in process.stderr
