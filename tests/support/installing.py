"""Builds the wheel as a user would, from a copy of the working tree."""

import subprocess
import sys
from pathlib import Path

from tests.support.paths import GO, ROOT

UV = Path(sys.executable).with_name("uv")
# Read, since `make set-module` changes it in a fork.
GO_MODULE = (GO / "go.mod").read_text().split()[1]
KERNELS = "sglang_ref_server/model/ops/native/_kernels.abi3.so"
# The client's tests, without the folders whose tests start the reference server.
CLIENT_TESTS = (
    *("-q", "-p", "no:cacheprovider", "-m", "not slow", "tests/client"),
    *(f"--ignore=tests/client/{name}" for name in ("cli", "conformance", "with_server")),
    # These need libraries that the client does without.
    "--ignore=tests/client/test_recordings.py",
    "--ignore=tests/client/text/test_reply_families.py",
)


def run(*command, **settings):
    """Returns the output. A failure shows it, as it may be another pytest's report."""
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, **settings)
    assert done.returncode == 0, f"{' '.join(map(str, command))} failed:\n{done.stdout}"
    return done.stdout


def copy_repository(folder):
    """A new repository with the working tree's files, without those that git ignores."""
    git = ["git", f"--git-dir={folder / '.git'}"]
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", "init", "--quiet", folder)
    run(*git, f"--work-tree={ROOT}", "add", "--all")
    run(*git, *author, "commit", "-qm", "Copy", cwd=folder)
    run("git", "checkout", "--quiet", ".", cwd=folder)
    return folder


def build_wheel(repository, folder, python=sys.executable, env=None):
    """Built from the source distribution, so that a file missing from that shows too."""
    run(UV, "build", "--quiet", "--python", python, "--out-dir", folder, repository, env=env)
    (path,) = folder.glob("*.whl")
    return path
