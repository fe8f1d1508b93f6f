"""The output of `batch`, which is also its only record of progress.

Records are appended as they finish, so a kill can cut only the last. A run that ends puts them in
input order, and keeps the newest of each line.
"""

import json
import os
import shutil
import sys
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_OPENING = b'{"version": '
_NONE = -1
_WAY_OUT = "Name another --output, or start again with --overwrite"


class BatchOutput:
    """The results file of one `batch` run. It is used from the command's one thread.

    `keys[line]` is the fingerprint of what that input line asks for now, or 0. A line counts as
    done only if the file has a result with that fingerprint. Call `resume` first: it locks the
    file against other runs, and drops a record that was cut short.
    """

    def __init__(self, path: Path, keys: Sequence[int]) -> None:
        self._path, self._keys = path.resolve(), keys
        self._offsets = array("q", [_NONE]) * len(keys)
        self._done = bytearray(len(keys))
        self._file = self._path.open("a+b")

    def resume(self, *, overwrite: bool) -> int:
        """Count the finished lines. A file with any other work in it is refused untouched."""
        self._lock()
        end = 0
        self._file.seek(0)
        for number, data in enumerate(() if overwrite else self._file, start=1):
            if not data.endswith(b"\n") and _OPENING.startswith(data[: len(_OPENING)]):
                break
            if data.strip():
                self._recall(number, data, end)
            end += len(data)
        self._file.truncate(end)
        return sum(self._done)

    def is_done(self, line: int) -> bool:
        return bool(self._done[line])

    def add(self, line: int, key: int, fields: dict[str, Any]) -> None:
        record = {"version": FORMAT_VERSION, "line": line, "key": f"{key:016x}"}
        data = json.dumps(record | fields, allow_nan=False).encode() + b"\n"
        self._offsets[line] = self._file.seek(0, os.SEEK_END)
        self._file.write(data)
        self._file.flush()

    def put_in_order(self) -> None:
        draft = self._path.with_name(f".{self._path.name}.sorting")
        try:
            with draft.open("wb") as file:
                shutil.copymode(self._path, draft)
                for offset in self._offsets:
                    if offset != _NONE:
                        self._file.seek(offset)
                        file.write(self._file.readline())
                file.flush()
                os.fsync(file.fileno())
            if sys.platform == "win32":  # Windows cannot replace an open file.
                self.close()
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing {self._path}") from None
            except OSError:
                pass  # Some network file systems have no locks.

    def _recall(self, number: int, data: bytes, offset: int) -> None:
        try:
            record = json.loads(data) if data.endswith(b"\n") else None
        except (ValueError, RecursionError):
            record = None
        match record:
            case {"version": int(version)} if version != FORMAT_VERSION:
                raise ValueError(
                    f"{self._path} has format version {version}, but this program reads "
                    f"{FORMAT_VERSION}. {_WAY_OUT}"
                )
            case {"version": _, "line": int(), "key": str(), "error": _}:
                pass  # The line is tried again.
            case {"version": _, "line": int(line), "key": str(key), "result": _}:
                if not 0 < line < len(self._keys) or key != f"{self._keys[line]:016x}":
                    raise ValueError(
                        f"{self._path} answers another request for input line {line}: that line, "
                        f"the options, the model or its weight version has changed. {_WAY_OUT}"
                    )
                self._offsets[line], self._done[line] = offset, True
            case _:
                raise ValueError(f"line {number} of {self._path} is no batch record. {_WAY_OUT}")
