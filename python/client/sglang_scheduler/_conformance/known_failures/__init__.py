"""The checks that each engine release was measured to fail, in a text file for each release."""

from importlib import resources


def shipped_lists() -> dict[str, bytes]:
    """Read each release's file, by the name that `--known-failures` takes."""
    return {
        file.name.removesuffix(".txt"): file.read_bytes()
        for file in sorted(resources.files(__name__).iterdir(), key=lambda file: file.name)
        if file.name.endswith(".txt")
    }
