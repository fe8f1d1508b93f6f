"""The tutorial and the guides for jobs work as they are written."""

import pytest

from tests.support.installing import copy_repository
from tests.support.paths import DOCS
from tests.support.reader import blocks, follow, installed_environment

TUTORIAL = blocks(DOCS / "tutorial.md")


@pytest.mark.interop
def test_the_tutorial_after_its_install(tmp_path):
    assert "pip install" in TUTORIAL[0][1]
    follow(TUTORIAL[1:], tmp_path, installed_environment())


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_whole_tutorial_in_a_new_clone(tmp_path):
    ours = ("PYTEST_", "PYTHONPATH", "CHECKOUT")
    env = {k: v for k, v in installed_environment().items() if not k.startswith(ours)}
    # The reader is told that this change shows a bug.
    change = "sed s/fail_after_tokens=3/fail_after_tokens=0/ test_ask.py > test_bug.py\n"
    bug = [("sh", change + "pytest -q test_bug.py || true\n"), ("text", "...'NoneType' object...")]
    follow(TUTORIAL + bug, copy_repository(tmp_path / "clone"), env)
    assert not list((tmp_path / "tutorial" / ".venv").glob("lib/*/site-packages/torch"))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("integration-tests.md", marks=pytest.mark.thorough),
        pytest.param("new-build.md", marks=pytest.mark.slow),
        pytest.param("go-gateway.md", marks=pytest.mark.slow),
    ],
)
def test_a_guide(name, tmp_path):
    follow(blocks(DOCS / "guides" / name), tmp_path, installed_environment())


@pytest.mark.parametrize(
    "page",
    [
        [("sh", "false\ntrue\n")],
        [("sh", "echo one\n"), ("text", "two\n")],
        [("python", "# gone.py\nkept\n"), ("sh", "cat gone.py\n"), ("text", "...lost\n")],
    ],
)
def test_a_failed_command_or_another_output_is_noticed(page, tmp_path):
    with pytest.raises(AssertionError):
        follow(page, tmp_path, installed_environment())
