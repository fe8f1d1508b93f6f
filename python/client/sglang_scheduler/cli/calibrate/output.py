"""The file that `calibrate` writes. Only a whole profile of a sound fit replaces an older one."""

import os
import shutil
from pathlib import Path

import click


def writable(_: click.Context, __: click.Parameter, path: Path) -> Path:
    """Refuse now what would otherwise fail after all the measuring."""
    try:
        if path.is_dir():
            raise click.BadParameter(f"{str(path)!r} is a folder")
        if _is_stream(path):
            return path
    except OSError as error:
        raise click.BadParameter(f"{str(path)!r:.200}: {error.strerror}") from None
    folder = Path(os.path.realpath(path)).parent
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise click.BadParameter(f"{str(folder)!r} is not a folder that can be written to")
    return path


def refuse_to_replace(path: Path, reason: str) -> None:
    """End the command if the file holds something, which may be a better profile."""
    if path.is_file() and path.stat().st_size:
        raise click.ClickException(
            f"{reason}, so {path} is left as it is. "
            "Try again while the worker is idle, or name a new file with --output"
        )


def write(path: Path, text: str) -> None:
    if _is_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    real = Path(os.path.realpath(path))  # A link stays a link.
    draft = real.with_name(f".calibrate-{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        if real.exists():
            shutil.copymode(real, draft)
        draft.replace(real)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device must be written to, and not replaced."""
    return path.exists() and not path.is_file()
