"""Measures work by counting it, which the machine's load cannot disturb."""

import gc
import sys


def lines_run(work):
    """The lines of Python that `work` runs on this thread, with its calls and returns."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    gc.disable()  # A collection runs callbacks and other tests' finalizers, which would count too.
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
        gc.enable()
    return count
