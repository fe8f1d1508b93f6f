"""Keeps the paths that callers name inside the folders that the operator allowed."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...backend import InputError
from ..errors import quote


def confine(name: str, allowed: Sequence[Path], members: Sequence[str] = ()) -> Path:
    """Links are followed first. The answer does not tell whether a path outside exists."""
    if not name or "\0" in name:
        raise InputError(f"{quote(name)} is not a path")
    folder = Path(os.path.realpath(name))
    for path in (folder, *(Path(os.path.realpath(folder / member)) for member in members)):
        if not any(map(path.is_relative_to, allowed)):
            raise InputError(f"{quote(name)} leads outside the server's --allowed-path folders")
    return folder
