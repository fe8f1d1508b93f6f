"""A model's files on the Hugging Face hub, by way of the hub's cache.

The cache holds whatever any program once fetched, so a file that it lacks may still exist. Only a
listing of the commit's files tells. A commit never changes, so the hub is asked for that once.
"""

import contextlib
import glob
import io
import json
import logging
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import IO, Any

_log = logging.getLogger(__name__)

# Newer releases of the hub's library keep listings in the first folder, and we use the second.
_THEIR_LISTINGS, _OUR_LISTINGS = "trees", "sglang-scheduler"
_LISTING_TIMEOUT_S = 10
_READ_BYTES = 1 << 20


class Snapshot:
    """One commit of a hub model: the cached one if there is any. One thread uses it at a time.

    `first` names the files to fetch if nothing is cached. A failure is an OSError.
    """

    def __init__(self, name: str, first: Sequence[str], revision: str | None = None) -> None:
        self._name, self._first, self._revision = name, list(first), revision
        self.folder = cached(name, revision or "main") or self._newest()

    def move_on(self) -> bool:
        """Go to the commit that the revision now names, and return whether that is another one."""
        old, self.folder = self.folder, self._newest()
        if has_moved := old.name != self.folder.name:
            vars(self).pop("_listing", None)
        return has_moved

    def names(self) -> set[str]:
        """List the commit's files. If the hub cannot tell, list those that the cache has."""
        return set(self._listing) or {
            path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*")
        }

    def open(self, name: str) -> IO[bytes]:
        """Open a file. If the cache lacks it, only the parts that are read are fetched."""
        if os.path.exists(self.folder / name):
            return open(self.folder / name, "rb")
        from huggingface_hub import HfFileSystem

        try:
            hub = HfFileSystem(skip_instance_cache=True)
            file = hub.open(f"{self._name}@{self.folder.name}/{name}", "rb", block_size=_READ_BYTES)
            return io.BufferedReader(_RemoteFile(file), _READ_BYTES)
        except Exception as error:
            raise OSError(_cause(error)) from error

    def _newest(self) -> Path:
        return _download(self._name, self._first, self._revision)

    def fetch(self, patterns: Sequence[str]) -> None:
        """Complete the folder with the files that match, or warn that the hub is out of reach."""
        wanted = (name for name in self._listing if matches(name, patterns))
        if missing := [name for name in wanted if not os.path.exists(self.folder / name)]:
            cause = "it is out of reach"
            try:
                _download(self._name, list(map(glob.escape, missing)), self.folder.name)
            except OSError as error:
                cause = str(error)
            if left := [name for name in missing if not os.path.exists(self.folder / name)]:
                message = "the cached %r lacks %s, and the hub did not help: %s"
                _log.warning(message, self._name, ", ".join(left), cause)
                self._listing.difference_update(left)  # Nothing is asked for twice.

    @cached_property
    def _listing(self) -> set[str]:
        repository, commit = self.folder.parents[1], self.folder.name
        ours = repository / _OUR_LISTINGS / f"{commit}.json"
        for path in (repository / _THEIR_LISTINGS / ours.name, ours):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                return set(map(str, json.loads(path.read_bytes())["files"]))

        from huggingface_hub import model_info

        try:
            info = model_info(self._name, revision=commit, timeout=_LISTING_TIMEOUT_S)
        except Exception as error:
            message = "the cached %r may lack files, and the hub cannot be asked: %s"
            _log.warning(message, self._name, _cause(error))
            return set()
        names = [file.rfilename for file in info.siblings or ()]
        with contextlib.suppress(OSError):  # The cache may be read-only.
            ours.parent.mkdir(exist_ok=True)
            ours.write_text(json.dumps({"files": names}))
        return set(names)


class _RemoteFile(io.RawIOBase):
    """A file on the hub whose failures are OSErrors, whichever HTTP library lies below."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        try:
            return int(self._file.readinto(buffer))
        except Exception as error:
            raise OSError(_cause(error)) from error


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Match a file's path as a shell does, where a star stays within one folder."""
    return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)


def _download(name: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # Its HTTP library, and so its errors, vary by release.
        raise OSError(_cause(error)) from error


def cached(name: str, revision: str) -> Path | None:
    """Return the folder that the cache has for a model, without asking the hub."""
    from huggingface_hub.constants import HF_HUB_CACHE

    # The cache is read directly because importing the hub's client takes longer than a load.
    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    with contextlib.suppress(OSError, ValueError):  # A commit's hash has no ref.
        revision = (repository / "refs" / revision).read_text().strip()
    folder = repository / "snapshots" / revision
    return folder if revision.isalnum() and os.path.isdir(folder) else None


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
