"""The paths, make targets and identifiers that the pages name exist."""

import functools
import re

import pytest

from tests.support.paths import DOCS, ROOT
from tests.support.reader import SAVED_AS

FOLDERS = (
    ".ci",
    "benchmarks",
    "bindings",
    "docs",
    "engines",
    "examples",
    "proto",
    "python",
    "scripts",
    "tests",
)
SUFFIXES = (".py", ".go", ".proto", ".sh", ".toml", ".md", ".c", ".h")
FOR_CONTRIBUTORS = [ROOT / "CONTRIBUTING.md", DOCS / "internals" / "architecture.md"]
OF_TESTS = sorted((ROOT / "tests").glob("*/README.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *OF_TESTS, *sorted(DOCS.rglob("*.md"))]


@functools.cache
def files():
    """Bytecode is left out, since it lingers in a folder that has been moved."""
    below = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    return [path for path in (*ROOT.iterdir(), *below) if path.is_file() and path.suffix != ".pyc"]


@functools.cache
def path_endings():
    """A page may leave out the start of a path, such as the package that its section is about."""
    names = [path.relative_to(ROOT) for path in files()]
    paths = {path.parts for name in names for path in (name, *name.parents)}
    return {"/".join(parts[start:]) for parts in paths for start in range(len(parts))}


@functools.cache
def sources():
    kinds = set(SUFFIXES) - {".md"}
    found = (path for path in files() if path.suffix in kinds or path.name == "Makefile")
    return {path: path.read_text("utf-8") for path in found if path.name != "test_docs_names.py"}


@functools.cache
def source_words():
    return {word for text in sources().values() for word in re.findall(r"\w+", text)}


def code_in(text):
    """Returns what stands in backticks, and the lines of shell blocks without their comments."""
    shell = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", text))
    prose = re.sub(r"(?ms)^```.*?^```", "", text)
    return re.findall(r"`([^`]+)`", prose) + re.sub("#.*", "", shell).splitlines()


def missing_paths(text):
    words = (word.partition("::")[0] for code in code_in(text) for word in code.split())
    names = (word.removeprefix("./") for word in words if re.fullmatch(r"[\w.][\w./-]*", word))
    return [
        name
        for name in names
        if name.endswith(("/", *SUFFIXES)) or name.startswith(tuple(f"{f}/" for f in FOLDERS))
        if name.rstrip("/") not in path_endings() and name not in SAVED_AS.findall(text)
    ]


def missing_targets(text):
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    named = (re.match(r"make (?:-\S+ )?([\w-]+)", code) for code in code_in(text))
    return [match[1] for match in named if match and match[1] not in targets]


def missing_identifiers(text):
    names = (
        name
        for code in code_in(text)
        for name in re.findall(r"^[A-Za-z_][\w.]*(?=$|\()|(?<=::)\w+|(?<=-run )\w+", code)
        if not name.endswith(SUFFIXES)
    )
    return [name for name in names if not source_words().issuperset(name.split("."))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_paths_and_make_targets_exist(page):
    text = page.read_text("utf-8")
    assert missing_paths(text) + missing_targets(text) == []


@pytest.mark.parametrize("page", FOR_CONTRIBUTORS, ids=lambda page: page.name)
def test_the_identifiers_that_contributors_are_sent_to_exist(page):
    assert missing_identifiers(page.read_text("utf-8")) == []


def test_the_pages_that_the_source_names_exist():
    named = {name for text in sources().values() for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_stale_names_are_found():
    text = (
        "`engine/loop.py`, `engine/gone.py`, `gone/`, `Engine.call`, `Engine.long_gone`\n"
        "```sh\nmake lint\nmake gone\npytest tests/gone tests/conftest.py::test_long_gone\n```\n"
    )
    assert missing_paths(text) == ["engine/gone.py", "gone/", "tests/gone"]
    assert missing_targets(text) == ["gone"]
    assert missing_identifiers(text) == ["Engine.long_gone", "test_long_gone"]
