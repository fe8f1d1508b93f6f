"""Each row of the limits page states the source's own numbers, and has tests at its edge."""

import pkgutil
import re

import pytest

from sglang_ref_server.worker import limits
from tests.support.paths import ROOT

from .limits_rows import ROWS

UNITS = {"": 1, " KiB": 1 << 10, " MiB": 1 << 20, " GiB": 1 << 30}
LINES = (ROOT / "docs/reference/limits.md").read_text().splitlines()
PAGE = [line[2:].partition("| ")[::2] for line in LINES if line.startswith("| ")][1:]


def numbers_in(text):
    found = re.findall(r"(?<![-\w])(\d+(?:,\d{3})*(?:\.\d+)?)( [KMG]iB)?", text)
    return [float(number.replace(",", "")) * UNITS[unit] for number, unit in found]


def value_of(figure):
    if not isinstance(figure, str):
        return figure
    return pkgutil.resolve_name(figure) if ":" in figure else getattr(limits, figure)


def exists(test):
    path, _, name = test.partition("::")
    return bool(re.search(rf"^(async def|def|func) {name}\(", (ROOT / path).read_text(), re.M))


def test_every_row_of_the_page_has_one_entry():
    keys = {what: [key for key in ROWS if f"{what}|".startswith(key)] for what, _ in PAGE}
    assert [what for what, found in keys.items() if len(found) != 1] == []
    assert sorted(key for (key,) in keys.values()) == sorted(ROWS)


@pytest.mark.parametrize("key", ROWS)
def test_a_row_has_its_numbers_and_its_tests(key):
    figures, *tests = ROWS[key]
    (stated,) = [at_most for what, at_most in PAGE if f"{what}|".startswith(key)]
    assert numbers_in(stated) == list(map(value_of, figures))
    assert tests and [test for test in tests if not exists(test)] == []
