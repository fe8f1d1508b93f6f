"""The manual's examples run, and what it lists is complete."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from sglang_ref_server.cli import main
from sglang_ref_server.worker import limits
from sglang_scheduler import GenerateOptions
from tests.support import user_project
from tests.support.paths import DOCS, ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


# The testing page's examples are tests, which tests/server/testing/test_plugin.py gives to pytest.
# test_tutorial.py follows the pages whose examples are files, and the others have tests below.
APART = (
    "impersonation.md",
    "testing.md",
    "tutorial.md",
    "integration-tests.md",
    "README.md",
    "training.md",
)
SCRIPTS = [page for page in PAGES if python_blocks(page) and page.name not in APART]


@pytest.mark.parametrize("page", SCRIPTS, ids=lambda page: page.name)
def test_python_examples_run(page, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block.replace("127.0.0.1:30000", tiny.address), page, "exec"), namespace)


def test_the_readmes_examples_run_or_are_from_others_that_do(tiny, tmp_path):
    script, test, loop = python_blocks(PAGES[0])
    exec(script.replace("127.0.0.1:30000", tiny.address), {})
    assert "1 passed" in user_project.run_pytest(user_project.write(tmp_path, test))
    assert textwrap.indent(loop, "    ") in python_blocks(DOCS / "guides" / "training.md")[0]
    commands = user_project.blocks("sh", "../README.md")[1]
    assert commands in user_project.blocks("sh", "guides/new-build.md")[1]
    (block,) = user_project.blocks("go", "../README.md")
    example = (ROOT / "bindings" / "golang" / "text" / "example_test.go").read_text()
    assert "".join(re.sub("//.*", "", block).split()) in "".join(example.split())


@pytest.mark.interop
def test_the_impersonation_examples_run():
    """They fetch a model's configuration and tokenizer from the hub."""
    blocks = python_blocks(DOCS / "guides" / "impersonation.md")
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.interop
def test_the_training_examples_run(tmp_path):
    """In a process of their own, as they start a server and a torch.distributed group."""
    code = "\n".join(python_blocks(DOCS / "guides" / "training.md"))
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    assert code and subprocess.call([sys.executable, "-c", code], cwd=tmp_path, env=env) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)[#)]",
        re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL),
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    for name, anchor in re.findall(r"\]\(((?:[\w./-]+\.md)?)#([^)]+)\)", page.read_text()):
        text = (page.parent / (name or page.name)).read_text().lower()
        headings = [re.sub(r"[^\w -]", "", each) for each in re.findall(r"(?m)^#+ (.*)", text)]
        assert anchor in [each.replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_reference_has_every_keyword_of_generate():
    page = (DOCS / "reference" / "python-options.md").read_text()
    assert [name for name in GenerateOptions.__annotations__ if f"`{name}`" not in page] == []


def test_the_reference_has_every_flag_and_limit():
    page = (DOCS / "reference" / "flags.md").read_text()
    flags = {flag for option in main.params for flag in option.opts} - {"--version"}
    assert [flag for flag in flags if f"`{flag}`" not in page] == []
    table = (DOCS / "reference" / "limits.md").read_text()
    values = [value for name, value in vars(limits).items() if name.isupper()]
    forms = {v: (f"{v:,}", f"| {v / 2**10:g} KiB", f"| {v / 2**20:g} MiB") for v in values}
    assert [v for v in values if not any(form in table for form in forms[v])] == []
