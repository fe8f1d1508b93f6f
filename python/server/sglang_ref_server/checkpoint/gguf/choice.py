"""Picks one GGUF model among the files of a folder or a hub repository."""

import re
from collections.abc import Collection

from ...config import StartupError

SUFFIX = ".gguf"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_LISTED = 30


def is_gguf(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def parts_of(name: str) -> list[str]:
    """Name all the files of a model that llama.cpp has split, given any one of them."""
    if not (found := _PART.search(name)) or not int(found[2]):
        return [name]
    return [_PART.sub(f"-{part + 1:05}-of-{found[2]}", name) for part in range(int(found[2]))]


def choose(subject: str, names: Collection[str], wanted: str) -> str | None:
    """Return the only model, or the only one that has the wanted file name or type of weights."""
    if is_gguf(wanted) and wanted in names:
        return wanted
    # A projector for images and an importance matrix are GGUF files too, but no models.
    models = sorted(
        {
            _PART.sub(r"-00001-of-\2", name)
            for name in names
            if is_gguf(name) and not re.search(r"mmproj|(^|/)imatrix|imatrix\.gguf$", name.lower())
        }
    )
    ending = re.compile(rf"(^|[-./]){re.escape(wanted)}\.gguf$", re.IGNORECASE)
    found = [name for name in models if not wanted or ending.search(_PART.sub("", name))]
    if len(found) == 1 or not (found or wanted):
        return next(iter(found), None)
    listing = ", ".join((found or models)[:_LISTED]) or "none"
    if not found:
        raise StartupError(f"{subject} matches no GGUF file; there are: {listing}")
    raise StartupError(
        f"{subject} has {len(found)} GGUF models; add /FILE.gguf or :TYPE to choose one: {listing}"
    )
