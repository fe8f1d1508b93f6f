"""Finds other versions of CPython, and installs them where a tool here can."""

import glob
import json
import os
import shutil
import subprocess
import sys

from tests.support.installing import UV

# Says nothing for a pre-release or a free-threaded build, for which wheels are often missing.
_ASK_MINOR = """
import sys, sysconfig
if sys.version_info.releaselevel == "final" and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    print(sys.version_info.minor)
"""


def exactly(minor, folder):
    """Python 3.`minor`. It is installed under `folder` only if the machine lacks it."""
    python = _present().get(minor) or _install(f"3.{minor}", folder).get(minor)
    assert python, f"Python 3.{minor} is needed, and neither micromamba nor uv could install it"
    return python


def newest(folder):
    found = _install("3", folder) | _present()
    return found[max(found)]


def _present():
    listed = _output(UV, "python", "list", "cpython", "--only-installed", "--output-format=json")
    paths = [each["path"] for each in json.loads(listed or "[]")]  # uv's own, and those on PATH.
    if pyenv := _output("pyenv", "root"):
        paths += glob.glob(f"{pyenv}/versions/3.*/bin/python")
    return _by_minor([*paths, sys.executable])


def _install(version, folder):
    if shutil.which("micromamba"):
        channel = ["--override-channels", "--channel", "conda-forge"]
        _output(
            "micromamba", "create", "-qy", "-p", folder / "conda", *channel, f"python={version}"
        )
    else:
        _output(UV, "python", "install", "--no-bin", "--install-dir", folder, version)
    return _by_minor(folder.glob("*/bin/python3"))


def _by_minor(paths):
    answers = {path: _output(path, "-c", _ASK_MINOR) for path in paths}
    return {int(minor): os.fspath(path) for path, minor in answers.items() if minor}


def _output(*command):
    """Empty if the program is absent or fails."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip() if done.returncode == 0 else ""
