"""Finding a model's files, in a folder or on the Hugging Face hub."""

import glob
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from sglang_scheduler.text import _hub

from ..config import StartupError
from .files import CONFIG, TOKENIZER_FILES, WEIGHTS, weight_entry_names, weight_files

_OLDER_TOKENIZERS = ("vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")


class OutdatedCache(StartupError):
    """The cached commit lacks a file that is needed. The cache now names a newer one."""


class Source:
    """The folder or hub model that a flag names. It is used while the server starts.

    A hub model's files are fetched as they are asked for, and all come from one commit.
    """

    def __init__(self, flag: str, name: str, revision: str | None = None) -> None:
        self.name, self.revision, self.subject = name, revision, f"{flag} {name!r}"
        self._snapshot: _hub.Snapshot | None = None
        # This uses os.path, since pathlib raises on an unknown ~user, an overlong name or an
        # unreadable folder.
        folder = Path(os.path.expanduser(name))
        if (
            flag == "--tokenizer-path"
            and folder.name == "tokenizer.json"
            and os.path.isfile(folder)
        ):
            folder = folder.parent
        if name and os.path.isdir(folder):
            if revision is not None:
                raise StartupError(f"--revision is for a hub model, but {self.subject} is local")
        elif os.path.exists(folder) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"{self.subject} is not a folder")
        else:
            try:
                self._snapshot = _hub.Snapshot(name, (CONFIG, "tokenizer_config.json"), revision)
            except OSError as error:
                raise self._failed(error) from None
            folder = self._snapshot.folder
        self.folder = folder.resolve()

    @property
    def is_local(self) -> bool:
        return self._snapshot is None

    def fetch_config(self) -> None:
        """Get config.json alone, so that a model can be refused before it is fetched."""
        self._require(lambda: [self.folder / CONFIG])

    def fetch_weights(self) -> None:
        self._fetch(TOKENIZER_FILES)  # The generation and image settings are among these.
        for name in weight_entry_names(self.folder):
            if self.member(name):
                break
        self._require(lambda: weight_files(self.folder))

    def fetch_tokenizer(self) -> None:
        """Get a tokenizer.json, or an older kind of tokenizer to convert."""
        self._fetch((*TOKENIZER_FILES, "vocab.txt"))
        if not any(os.path.exists(self.folder / name) for name in _OLDER_TOKENIZERS):
            self._require(lambda: [self.folder / "tokenizer.json"])

    def member(self, name: str) -> Path | None:
        """Get a file that a model may lack."""
        self._fetch([glob.escape(name)])
        return self.folder / name if os.path.exists(self.folder / name) else None

    def _fetch(self, patterns: Sequence[str]) -> None:
        if self._snapshot:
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
                advice = "; only safetensors weights are read, never pickles or GGUF"
                raise StartupError(
                    f"{self.subject} has no {path.name}{advice if path.name == WEIGHTS else ''}"
                )

    def _failed(self, error: OSError) -> StartupError:
        return StartupError(
            f"{self.subject} is not a folder, and fetching it from the Hugging Face Hub "
            f"failed: {error}"
        )
