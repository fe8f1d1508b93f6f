"""Our programs beside other people's. Every test in this folder is in the interop tier."""

import pytest


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.interop)
