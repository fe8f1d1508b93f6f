"""xgrammar, installed beside our own packages. A test that uses it is marked `interop`."""

import importlib
import sys
import tempfile
from functools import cache

from tests.support.installing import UV, run

PINS = "xgrammar==0.2.9", "apache-tvm-ffi==0.1.16"


@cache
def _folder():
    """The cache keeps the folder until the process ends, since its library stays loaded."""
    folder = tempfile.TemporaryDirectory()
    flags = "--quiet", "--no-deps", "--python", sys.executable, "--target", folder.name
    run(UV, "pip", "install", *flags, *PINS)
    sys.path.append(folder.name)
    return folder


def load():
    _folder()
    return importlib.import_module("xgrammar")
