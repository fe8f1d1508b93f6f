"""The version that the server reports where a protocol asks for its engine's."""

import functools
import importlib.metadata


@functools.cache
def version() -> str:
    try:
        return importlib.metadata.version("sglang-scheduler")
    except importlib.metadata.PackageNotFoundError:  # The server runs from a source tree.
        return "unknown"
