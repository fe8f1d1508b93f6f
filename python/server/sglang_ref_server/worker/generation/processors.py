"""The logit processors that the operator registered. Requests can only name them."""

import functools
import importlib
from collections.abc import Sequence

from ...config import StartupError
from ..deployment import LogitProcessor


def import_processors(entries: Sequence[str]) -> dict[str, LogitProcessor]:
    processors: dict[str, LogitProcessor] = {}
    for entry in entries:
        name, _, target = entry.partition("=")
        module, _, attribute = target.partition(":")
        if not (name and module and attribute):
            raise StartupError(f"--logit-processor must be NAME=module:callable, got {entry!r}")
        if name in processors:
            raise StartupError(f"--logit-processor names {name!r} twice")
        try:
            found = functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
        except Exception as error:  # Importing runs the operator's code.
            raise StartupError(f"--logit-processor {entry!r}: {error!r}") from None
        if not callable(found):
            raise StartupError(f"--logit-processor {entry!r}: {attribute} is not callable")
        processors[name] = found
    return processors
