"""Says how to install one of the package's extras, in a command that works from any folder.

The package is on no index, so `pip install "sglang-scheduler[sim]"` could fetch a stranger's
package of that name. The command names the extra's own requirements instead.
"""

import re
import shlex
from collections.abc import Iterator, Sequence

_PACKAGE = "sglang-scheduler"


def install_command(extra: str) -> str:
    import importlib.metadata  # It is slow to import, and only a failed start needs it.

    try:
        declared = importlib.metadata.requires(_PACKAGE) or []
    except importlib.metadata.PackageNotFoundError:  # The source runs without being installed.
        return f'pip install "CHECKOUT[{extra}]", where CHECKOUT is the folder of pyproject.toml'
    return shlex.join(["pip", "install", *_requirements(extra, declared)])


def _requirements(extra: str, declared: Sequence[str]) -> Iterator[str]:
    for line in declared:
        requirement, is_of_extra = re.subn(rf"""(;| and) *extra == ["']{extra}["']$""", "", line)
        if not is_of_extra:
            continue
        if included := re.fullmatch(rf"{_PACKAGE}\[(.+)\] *", requirement):
            yield from _requirements(included[1], declared)
        else:
            yield requirement
