"""Getting a tokenizer's files from a folder, the Hugging Face hub or a ZIP archive.

Failures are OSError or ValueError with the cause alone; the caller names the source.
"""

import io
import os
import re
from pathlib import Path

TOKENIZER = "tokenizer.json"
CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE, TEMPLATE_JSON = "chat_template.jinja", "chat_template.json"
_NAMES = (TOKENIZER, CONFIG, SPECIAL_TOKENS, TEMPLATE, TEMPLATE_JSON)

# The smg gateway applies these limits to the same archive.
MAX_ARCHIVE_BYTES = 200 << 20
_MAX_UNPACKED_BYTES = 500 << 20
_MAX_ENTRIES = 50
_LEAVES_FOLDER = re.compile(r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.($|[/\\])")
_END_RECORD = b"PK\x05\x06"


def read_source(source: str | os.PathLike[str]) -> dict[str, bytes]:
    """Read the files of a folder, those beside a tokenizer.json, or those of a hub model."""
    path = Path(source).expanduser()
    if not path.exists():
        if not _could_be_hub_name(source):
            raise FileNotFoundError("no such file or folder")
        path = _hub_folder(os.fspath(source))
    folder = path if path.is_dir() else path.parent
    paths = {name: folder / name for name in _NAMES}
    if path != folder:
        paths[TOKENIZER] = path
    return {name: file.read_bytes() for name, file in paths.items() if file.is_file()}


def _could_be_hub_name(source: str | os.PathLike[str]) -> bool:
    return (
        isinstance(source, str)
        and source[:1].isalnum()
        and source.count("/") <= 1
        and not source.endswith(".json")
    )


def _hub_folder(name: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    # The cache is read directly because importing the hub's client takes longer than the load.
    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    if (main := repository / "refs" / "main").is_file():
        folder = repository / "snapshots" / main.read_text().strip()
        if (folder / TOKENIZER).is_file() and (folder / CONFIG).is_file():
            return folder

    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(_NAMES)))
    except Exception as error:  # Its HTTP library, and so its errors, vary by release.
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"no such folder, and the hub did not provide it: {cause}") from error


def _check_entries(count: int) -> None:
    if count > _MAX_ENTRIES:
        raise ValueError(f"it has {count} entries, but the limit is {_MAX_ENTRIES}")


def read_archive(archive: bytes) -> dict[str, bytes]:
    """Read the files in memory: a member's name is never used as a path."""
    import zipfile
    import zlib

    if len(archive) > MAX_ARCHIVE_BYTES:
        raise ValueError(f"it is larger than {MAX_ARCHIVE_BYTES >> 20} MiB")
    # zipfile would first parse the whole directory, which can hold millions of entries.
    end = archive.rfind(_END_RECORD, -(1 << 16) - 22)
    if end >= 0:
        _check_entries(int.from_bytes(archive[end + 10 : end + 12], "little"))
    try:
        with zipfile.ZipFile(io.BytesIO(archive)) as bundle:
            members = bundle.infolist()
            _check_entries(len(members))
            if sum(member.file_size for member in members) > _MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to more than {_MAX_UNPACKED_BYTES >> 20} MiB")
            for member in members:
                if _LEAVES_FOLDER.search(member.filename):
                    raise ValueError(f"the path {member.filename!r:.80} leaves the archive")
            files = {}
            for member in members:
                if member.filename not in _NAMES:
                    continue
                # Only deflate, read with a size, stops inflating at the size that was declared.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError(f"{member.filename} is neither stored nor deflated")
                with bundle.open(member) as file:
                    files[member.filename] = file.read(member.file_size)
            return files
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(f"it is not a readable ZIP file: {error}") from error
