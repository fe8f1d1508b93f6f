"""Opens a recording for a new run, whatever state the last run left it in."""

import contextlib
import json
import mmap
import os
import sys
from typing import BinaryIO

from sglang_scheduler._recording.file import check_header, header_line

_LONGEST_HEADER = 1 << 20


def open_for_appending(path: str | os.PathLike[str]) -> BinaryIO:
    """Raise a ValueError, and leave the file as it is, if it holds anything but a recording."""
    with contextlib.ExitStack() as on_failure:
        # It will hold people's prompts, so only its owner may read a new file.
        file = on_failure.enter_context(
            open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600))
        )
        _lock(file, path)
        if os.fstat(file.fileno()).st_size:
            file.seek(0)
            check_header(path, _value(file.readline(_LONGEST_HEADER)))
            _end_last_line(file)
        file.write(header_line())
        file.flush()
        on_failure.pop_all()
    return file


def _lock(file: BinaryIO, path: str | os.PathLike[str]) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another recorder is writing to {path}") from None


def _end_last_line(file: BinaryIO) -> None:
    """Remove the half of a line that a killed recorder left."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.rfind(b"\n") + 1
        last = content[start:]
    if _value(last) is not None:
        file.write(b"\n")
    elif last:
        file.truncate(start)


def _value(line: bytes) -> object:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
