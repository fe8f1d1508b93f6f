"""Runs the Go tests that need the real server, which a build tag keeps from a plain `go test`."""

import os
import shutil
import subprocess

from .installing import run
from .paths import GO


def run_real_server_tests(package, *flags, variables):
    command = [shutil.which("go"), "test", "-tags=realserver", "-count=1", "-timeout=4m", "-v"]
    settings = {"cwd": GO, "env": os.environ | variables, "stderr": subprocess.STDOUT}
    return run(*command, *flags, f"./{package}", **settings)
