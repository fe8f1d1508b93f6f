"""A user's project, away from the checkout, whose tests come from docs/guides/testing.md."""

import os
import re
import subprocess
import sys

from tests.support.paths import DOCS


def blocks(language, page="guides/testing.md"):
    text = (DOCS / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def write(folder, tests):
    folder.mkdir(exist_ok=True)
    (service,) = [block for block in blocks("python") if block.startswith("# my_service.py")]
    (folder / "my_service.py").write_text(service)
    (folder / "test_it.py").write_text(tests)
    return folder


def run_pytest(folder, *options, python=sys.executable):
    """Returns what it printed."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [python, "-m", "pytest", "-q", "-Werror", *options]
    if python == sys.executable:  # The development tools bring plugins that are slow to load.
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        command += ["-p", "sglang_ref_server.pytest_plugin"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    return done.stdout + done.stderr
