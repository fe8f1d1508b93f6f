"""Measures work by counting it, which the machine's load cannot disturb."""

import sys


def lines_run(work):
    """The lines of Python that `work` runs on this thread, with its calls and returns."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count
