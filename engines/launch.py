"""What a way of serving is given, and what it must say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

SHIMS = Path(__file__).parent / "shims"
HOST = "127.0.0.1"


@dataclass(frozen=True)
class Setting:
    """The circumstances of one start."""

    home: Path  # The release's install.
    model: str  # A hub name or a folder, as the user gave it.
    model_folder: Path
    port: int  # For gRPC. The next port is free too.
    scratch: Path  # An empty folder, removed when the engine stops.
    flags: Sequence[str]  # The user's own, which come last and so win.


@dataclass(frozen=True)
class Launch:
    """How to start an engine. It is ready when its port is open and its log holds `ready`."""

    command: Sequence[str | Path]
    environment: Mapping[str, str]
    ready: str = ""
    # What its log holds once it can serve no more, if its first process may outlive that.
    fatal: str | None = None


def program(home: Path, name: str) -> Path:
    return home / "venv" / "bin" / name


def package(home: Path, name: str) -> Path:
    (folder,) = home.glob(f"venv/lib/python3*/site-packages/{name}")
    return folder
