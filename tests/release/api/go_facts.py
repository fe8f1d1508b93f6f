"""Facts about Go packages."""

import subprocess

from tests.support.paths import GO

SOURCE = GO


def facts(folder=SOURCE):
    # Named as files, the tool builds without the tools module and its newer Go.
    command = ["go", "run", *sorted((SOURCE / "tools" / "apifacts").glob("*.go")), folder]
    done = subprocess.run(command, cwd=SOURCE, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.splitlines()
