import errno
import hashlib
import os
import shutil
from pathlib import Path

import pytest

from sglang_ref_server.worker.disk.folder import PageFolder
from sglang_ref_server.worker.disk.page_file import PageName

KV = bytes(range(128))
BLOCK = 4096


def name(number):
    return PageName(b"o" * 32, hashlib.sha256(b"%d" % number).digest())


def file_of(folder, number):
    return folder.path / f"{'6f' * 8}-{name(number).prefix.hex()}.kvpage"


@pytest.fixture
def folder(tmp_path):
    folder = PageFolder(tmp_path.resolve() / "pages", 20 * BLOCK, len(KV))
    folder.prepare()
    return folder


def test_a_file_of_version_1_still_opens(folder):
    shutil.copy(Path(__file__).with_name("version-1.kvpage"), file_of(folder, 0))
    assert folder.read(name(0)) == KV


def test_a_file_is_laid_out_as_the_guide_says(folder):
    folder.write(name(0), KV)
    body = b"SGLREFKV\1\0\0\0" + b"".join(name(0)) + (128).to_bytes(8, "little") + KV
    assert file_of(folder, 0).read_bytes() == body + hashlib.sha256(body).digest()
    assert file_of(folder, 0).stat().st_mode & 0o777 == 0o600


def test_any_other_content_is_a_miss_and_is_written_again(folder):
    folder.write(name(0), KV)
    folder.write(name(1), KV)
    good = file_of(folder, 0).read_bytes()
    version_2 = good[:8] + b"\2" + good[9:-32]
    shorter = good[:76] + (64).to_bytes(8, "little") + KV[:64]
    for bad in [
        *(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))),
        *(good[:length] for length in range(len(good))),
        *(body + hashlib.sha256(body).digest() for body in (version_2, shorter)),
        good + b"\0",
        file_of(folder, 1).read_bytes(),
    ]:
        file_of(folder, 0).write_bytes(bad)
        assert folder.read(name(0)) is None
    folder.write(name(0), KV)
    assert folder.read(name(0)) == KV


def test_the_pages_used_longest_ago_make_room(folder):
    for number in range(100):
        folder.write(name(number), KV)
        folder.touch([name(0)])
        assert len(os.listdir(folder.path)) <= 20
    assert folder.touch([name(0), name(1), name(99)]) == [True, False, True]
    assert len(os.listdir(folder.path)) >= 18


def test_writers_that_share_a_folder_share_its_limit(folder):
    writers = [folder, PageFolder(folder.path, 20 * BLOCK, len(KV))]
    for number in range(100):
        writers[number % 2].write(name(number), KV)
        assert len(os.listdir(folder.path)) <= 22
    assert writers[0].read(name(99)) == KV


def test_other_files_and_links_are_neither_read_nor_deleted(folder, tmp_path):
    folder.write(name(0), KV)
    outside = file_of(folder, 0).rename(tmp_path / "outside")
    file_of(folder, 0).symlink_to(outside)
    os.mkfifo(file_of(folder, 1))
    file_of(folder, 2).mkdir()
    (folder.path / "notes.kvpage").write_bytes(bytes(30 * BLOCK))
    others = set(os.listdir(folder.path))
    assert [folder.read(name(number)) for number in range(3)] == [None] * 3
    for number in range(3, 50):
        folder.write(name(number), KV)
    folder.clear()
    assert set(os.listdir(folder.path)) == others and outside.exists()


def test_a_folder_that_has_become_a_link_is_not_followed(folder, tmp_path):
    folder.write(name(0), KV)
    folder.path.symlink_to(folder.path.rename(tmp_path / "moved"))
    for use in (folder.clear, lambda: folder.write(name(1), KV), lambda: folder.read(name(0))):
        with pytest.raises(NotADirectoryError):
            use()
    assert len(os.listdir(tmp_path / "moved")) == 1


def test_a_write_that_fails_leaves_nothing(folder, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(OSError, match="No space"):
        folder.write(name(0), KV)
    assert os.listdir(folder.path) == []
