"""Finding a model's files, in a folder or on the Hugging Face hub."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from sglang_scheduler.text import _hub

from ..config import StartupError
from .files import (
    CONFIG,
    GGUF_LINK,
    TOKENIZER_FILES,
    WEIGHTS,
    scratch_folder,
    weight_entry_names,
    weight_files,
)
from .gguf import choice

_OLDER_TOKENIZERS = ("vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
# SGLang and vLLM name a repository's GGUF file as OWNER/REPO/FILE.gguf or OWNER/REPO:TYPE.
_HUB_FILE = re.compile(r"(\w[^/]*/[^/]+)/(.+\.gguf)", re.IGNORECASE)
_WITH_TYPE = re.compile(r"(.+):([\w.-]+)")


class OutdatedCache(StartupError):
    """The cached commit lacks a file that is needed. The cache now names a newer one."""


class Source:
    """The folder or hub model that a flag names. It is used while the server starts.

    A hub model's files are fetched as they are asked for, and all come from one commit. For a GGUF
    model, `folder` is a stand-in, into which its settings are translated as they are asked for.
    """

    def __init__(self, flag: str, name: str, revision: str | None = None) -> None:
        self.name, self.revision, self.subject = name, revision, f"{flag} {name!r}"
        self._snapshot: _hub.Snapshot | None = None
        name, wanted = _split_choice(name)
        # This uses os.path, since pathlib raises on an unknown ~user, an overlong name or an
        # unreadable folder.
        folder = Path(os.path.expanduser(name))
        if (
            flag == "--tokenizer-path"
            and folder.name == "tokenizer.json"
            and os.path.isfile(folder)
        ):
            folder = folder.parent
        if choice.is_gguf(folder.name) and os.path.isfile(folder):
            folder, wanted = folder.parent, folder.name
        if name and os.path.isdir(folder):
            if revision is not None:
                raise StartupError(f"--revision is for a hub model, but {self.subject} is local")
        elif choice.is_gguf(name) and not wanted:
            raise StartupError(f"{self.subject} is not a file")
        elif os.path.exists(folder) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"{self.subject} is not a folder")
        else:
            try:
                self._snapshot = _hub.Snapshot(name, (CONFIG, "tokenizer_config.json"), revision)
            except OSError as error:
                raise self._failed(error) from None
            folder = self._snapshot.folder
        self.folder = self._origin = folder.resolve()
        self._gguf = None
        if file := self._find_gguf(flag, wanted):
            from .gguf.model import GgufModel  # This imports numpy, which a start may not need.

            self.folder = scratch_folder()
            (self.folder / GGUF_LINK).symlink_to(self._origin / file)
            self._gguf = (
                GgufModel(file, self._snapshot.open)
                if self._snapshot
                else GgufModel(os.fspath(self._origin / file))
            )

    @property
    def is_local(self) -> bool:
        return self._snapshot is None

    @property
    def loads_by_name(self) -> bool:
        """Whether a caller finds these files by the name. A hub name leads to the main branch."""
        return not self.is_local and self.revision is None and self._gguf is None

    def fetch_config(self) -> None:
        """Get config.json alone, so that a model can be refused before it is fetched."""
        if self._gguf:
            return self._gguf.write_config(self.folder)
        self._require(lambda: [self.folder / CONFIG])

    def fetch_weights(self) -> None:
        if self._gguf:
            parts = self._gguf.files
            if self._snapshot:
                self._snapshot.fetch(list(map(glob.escape, parts)))
            if missing := [part for part in parts if not os.path.exists(self._origin / part)]:
                raise StartupError(f"{self.subject}: {missing[0]} could not be fetched")
            return
        self._fetch(TOKENIZER_FILES)  # The generation and image settings are among these.
        for name in weight_entry_names(self.folder):
            if self.member(name):
                break
        self._require(lambda: weight_files(self.folder))

    def find_weights(self) -> None:
        """Refuse a model whose weights `fetch_weights` would not find, and fetch none of them."""
        if self._snapshot is None:
            self.fetch_weights()
        elif not self._gguf:
            self._fetch(TOKENIZER_FILES)
            if self._snapshot.names().isdisjoint(entries := weight_entry_names(self.folder)):
                self._require(lambda: [self.folder / entries[0]])

    def fetch_tokenizer(self) -> None:
        """Get a tokenizer.json, or an older kind of tokenizer to convert."""
        if self._gguf:
            return self._gguf.write_tokenizer(self.folder)
        self._fetch((*TOKENIZER_FILES, "vocab.txt"))
        if not any(os.path.exists(self.folder / name) for name in _OLDER_TOKENIZERS):
            self._require(lambda: [self.folder / "tokenizer.json"])

    def member(self, name: str) -> Path | None:
        """Get a file that a model may lack."""
        self._fetch([glob.escape(name)])
        return self.folder / name if os.path.exists(self.folder / name) else None

    def _find_gguf(self, flag: str, wanted: str) -> str | None:
        """A GGUF file counts if it is asked for, or if the usual files are not there."""
        try:
            names = self._snapshot.names() if self._snapshot else set(os.listdir(self._origin))
        except OSError:  # A folder's files may be readable although its listing is not.
            names = {wanted} if choice.is_gguf(wanted) else set()
        usual = ("tokenizer.json", *_OLDER_TOKENIZERS) if flag == "--tokenizer-path" else ()
        if not wanted and any(name.endswith((".safetensors", *usual)) for name in names):
            return None
        return choice.choose(self.subject, names, wanted)

    def _fetch(self, patterns: Sequence[str]) -> None:
        if self._snapshot and not self._gguf:
            self._snapshot.fetch(patterns)

    def _require(self, needed: Callable[[], list[Path]]) -> None:
        self._fetch([glob.escape(path.name) for path in needed()])
        for path in needed():
            if not os.path.exists(path):
                try:
                    if self._snapshot and self._snapshot.move_on():
                        raise OutdatedCache(f"{self.subject} has changed on the hub; start again")
                except OSError as error:
                    raise self._failed(error) from None
                advice = "; only safetensors and GGUF weights are read, never pickles"
                raise StartupError(
                    f"{self.subject} has no {path.name}{advice if path.name == WEIGHTS else ''}"
                )

    def _failed(self, error: OSError) -> StartupError:
        return StartupError(
            f"{self.subject} is not a folder, and fetching it from the Hugging Face Hub "
            f"failed: {error}"
        )


def _split_choice(name: str) -> tuple[str, str]:
    """Separate a folder or repository from the GGUF file or type that is asked of it, if any."""
    path = os.path.expanduser(name)
    if os.path.lexists(path):
        return name, ""
    # A misspelt file in a folder that exists is not looked for on the hub.
    found = None if os.path.isdir(os.path.dirname(path)) else _HUB_FILE.fullmatch(name)
    found = found or _WITH_TYPE.fullmatch(name)
    return (found[1], found[2]) if found else (name, "")
