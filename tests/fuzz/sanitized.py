"""`python sanitized.py LIBRARY [PYTEST ARGUMENTS]` runs tests on that build of the kernels.

Without tests it overruns a buffer on purpose, which the sanitizer must report.
"""

import array
import importlib.util
import sys

import pytest

NAME = "sglang_ref_server.model.ops.native._kernels"

if __name__ == "__main__":
    library, *arguments = sys.argv[1:]
    spec = importlib.util.spec_from_file_location(NAME, library)
    kernels = sys.modules[NAME] = importlib.util.module_from_spec(spec)
    if arguments:
        sys.exit(pytest.main(arguments))
    values = array.array("f", bytes(4096))
    start, length = values.buffer_info()
    kernels.rms_norm(kernels.new_machine("portable", 1), start, start, start, 2, length, 1e-5)
