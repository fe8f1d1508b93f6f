"""A folder of page files, which several servers may share."""

import contextlib
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...cancellation import stop_if_cancelled
from . import page_file
from .page_file import PageName

_OUR_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.kvpage(\.[0-9a-f]{16}\.tmp)?")
_BLOCK_BYTES = 4096  # A file takes whole blocks of the disk.
# A trim frees this share of the limit, and the folder is measured again once as much was written.
_SLACK = 0.1


def disk_bytes(file_bytes: int) -> int:
    return -(-file_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


class PageFolder:
    """Keeps one file for each page, and deletes those used longest ago to stay within a size.

    It follows no link, and deletes only regular files that have its own kind of name. The files
    are the only index, so processes need no lock. Its methods block and raise OSError. Any thread
    may read, and one at a time may write.
    """

    def __init__(self, path: Path, max_bytes: int, page_bytes: int) -> None:
        self.path, self._max_bytes = path, max_bytes
        self._file_bytes = page_bytes + page_file.OVERHEAD_BYTES
        self._allowance = 0  # This much may be written before the folder is measured again.

    def prepare(self) -> None:
        """Make the folder, and bring it within the limit."""
        with self._opened(creates=True) as folder:
            if not os.access(self.path, os.W_OK):
                raise PermissionError(f"{self.path} is not writable")
            self._trim(folder, 0)

    def touch(self, names: Sequence[PageName]) -> list[bool]:
        """Tell which pages have a file, and mark those as used, with the first as the latest."""
        now = time.time_ns()
        with self._opened() as folder:
            return [_touch(folder, name, now - place) for place, name in enumerate(names)]

    def read(self, name: PageName) -> memoryview | None:
        """Return a page's KV. A file that does not hold it is deleted, to be written again."""
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # A pipe would block the opening.
        with self._opened() as folder:
            if not _is_file(folder, file_name := _file_name(name)):
                return None
            with open(os.open(file_name, flags, dir_fd=folder), "rb") as file:
                kv = page_file.decode(name, file.read(self._file_bytes + 1))
            if kv is None or len(kv) + page_file.OVERHEAD_BYTES != self._file_bytes:
                _delete(folder, file_name)
                return None
            return kv

    def write(self, name: PageName, kv: bytes) -> None:
        with self._opened(creates=True) as folder:
            if _touch(folder, name, time.time_ns()):
                return
            if (size := disk_bytes(self._file_bytes)) > self._allowance:
                self._trim(folder, size)
            self._allowance -= size
            draft = f"{_file_name(name)}.{secrets.token_hex(8)}.tmp"
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            try:
                # KV gives its prompt away, so it is for the owner alone. It needs no fsync, since
                # the checksum finds what a power cut has left.
                with open(os.open(draft, flags, 0o600, dir_fd=folder), "wb") as file:
                    file.write(page_file.encode(name, kv))
                os.replace(draft, _file_name(name), src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                _delete(folder, draft)
                raise

    def clear(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._opened() as folder:
            for _, _, file_name in _our_files(folder):
                _delete(folder, file_name)

    def _trim(self, folder: int, wanted_bytes: int) -> None:
        files, slack = sorted(_our_files(folder), reverse=True), int(self._max_bytes * _SLACK)
        free = self._max_bytes - sum(size for _, size, _ in files)
        if free < wanted_bytes:
            while files and free < max(slack, wanted_bytes):
                _, size, file_name = files.pop()
                _delete(folder, file_name)
                free += size
        self._allowance = min(free, slack)

    @contextlib.contextmanager
    def _opened(self, *, creates: bool = False) -> Iterator[int]:
        """The folder is opened for each use, since it may have been deleted or replaced."""
        stop_if_cancelled()
        if Path(os.path.realpath(self.path)) != self.path:
            raise NotADirectoryError(f"{self.path} now leads through a link")
        if creates:
            os.makedirs(self.path, exist_ok=True)
        folder = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            yield folder
        finally:
            os.close(folder)


def _file_name(name: PageName) -> str:
    return f"{name.origin[:8].hex()}-{name.prefix.hex()}.kvpage"


def _is_file(folder: int, file_name: str) -> bool:
    try:
        return stat.S_ISREG(os.lstat(file_name, dir_fd=folder).st_mode)
    except FileNotFoundError:
        return False


def _touch(folder: int, name: PageName, time_ns: int) -> bool:
    if is_there := _is_file(folder, file_name := _file_name(name)):
        with contextlib.suppress(OSError):  # A disk that has become read-only still serves.
            os.utime(file_name, ns=(time_ns, time_ns), dir_fd=folder, follow_symlinks=False)
    return is_there


def _delete(folder: int, file_name: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another server was quicker.
        os.unlink(file_name, dir_fd=folder)


def _our_files(folder: int) -> Iterator[tuple[int, int, str]]:
    """Yield each file's time of last use, its size on the disk and its name."""
    for file_name in filter(_OUR_NAME.fullmatch, os.listdir(folder)):
        stop_if_cancelled()
        with contextlib.suppress(FileNotFoundError):
            facts = os.lstat(file_name, dir_fd=folder)
            if stat.S_ISREG(facts.st_mode):
                yield facts.st_mtime_ns, disk_bytes(facts.st_size), file_name
