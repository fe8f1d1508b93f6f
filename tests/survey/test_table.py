"""The docs' table of families is what the survey finds."""

import subprocess
import sys

import pytest
import transformers

from tests.support.paths import ROOT
from tests.survey import page
from tests.survey.trial import KINDS, NOT_SHRUNK, SERVED, WRONG


def verdicts(*kinds):
    """Runs the survey in a process of its own, since it forks and this one has threads."""
    command = [sys.executable, "-m", "tests.survey", *kinds]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    return dict(line.split(": ")[:2] for line in lines)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_most_families_are_served_and_none_wrongly():
    found = verdicts(*KINDS)
    assert sorted(found) == KINDS
    assert [kind for kind in found if found[kind] == WRONG] == []
    shrunk = [verdict for verdict in found.values() if verdict != NOT_SHRUNK]
    assert shrunk.count(SERVED) >= 0.85 * len(shrunk) and len(shrunk) >= 0.9 * len(KINDS)
    assert found == page.listed(page.PATH.read_text()), "run `make survey`"


@pytest.mark.thorough
def test_a_sample_of_the_table_is_true():
    listed = page.listed(page.PATH.read_text())
    sample = [kind for kind in sorted(listed)[::20] if kind in KINDS]
    assert len(sample) > 5, transformers.__version__
    assert verdicts(*sample) == {kind: listed[kind] for kind in sample}
