"""Tests share code only through helper modules, so that each test file can change by itself."""

import ast
from pathlib import Path

import pytest

from tests.support.paths import ROOT


def imported_files(path, source):
    """The files under tests/ that `source`, the module at `path`, imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [Path(*alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = path.parents[node.level - 1] if node.level else Path()
            module = package.joinpath(*(node.module or "").split("."))
            names = [module, *(module / alias.name for alias in node.names)]
        else:
            continue
        files = (name.with_name(f"{name.name}.py") for name in names if name.parts[0] == "tests")
        yield from (file for file in files if (ROOT / file).is_file())


def forbidden_imports(path, source):
    return [
        str(file)
        for file in imported_files(path, source)
        if file.name.startswith("test_")
        or file.name == "conftest.py"
        or file.parent not in (Path("tests/support"), *path.parents)
    ]


def test_a_test_imports_only_from_support_and_from_helpers_beside_or_above_it():
    found = {
        str(path): files
        for path in (file.relative_to(ROOT) for file in (ROOT / "tests").rglob("*.py"))
        if (files := forbidden_imports(path, (ROOT / path).read_bytes()))
    }
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "import tests.release.test_layout",
        "from tests.release import test_layout",
        "from .test_layout import imported_files",
        "def late():\n    from tests.conftest import tiny",
        "from .. import conftest",
        "from tests.fuzz.messages import requests",
    ],
)
def test_each_kind_of_forbidden_import_is_found(source):
    assert len(forbidden_imports(Path("tests/release/test_new.py"), source)) == 1
