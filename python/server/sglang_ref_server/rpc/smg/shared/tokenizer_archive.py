"""The tokenizer's files as the flat ZIP that GetTokenizer sends."""

import asyncio
import hashlib
import io
import zipfile
from collections.abc import AsyncGenerator
from pathlib import Path

from sglang_scheduler.proto.sglang import common_pb2

from ....checkpoint.files import TOKENIZER_FILES
from ....worker.errors import CallError, ErrorKind

_PIECE_BYTES = 64 << 10


class TokenizerArchive:
    """Packs the files when they are first asked for, and keeps the result."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._archive: bytes | None = None

    async def send(
        self, _: common_pb2.GetTokenizerRequest
    ) -> AsyncGenerator[common_pb2.GetTokenizerChunk, None]:
        if self._folder is None:
            raise CallError(ErrorKind.WRONG_STATE, "the model has no tokenizer")
        archive = self._archive = self._archive or await asyncio.to_thread(self._pack, self._folder)
        for start in range(0, len(archive), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            checksum = hashlib.sha256(archive).hexdigest() if end >= len(archive) else ""
            yield common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=checksum)

    def _pack(self, folder: Path) -> bytes:
        paths = {path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for path in sorted(filter(Path.is_file, paths)):
                # ZipInfo's fixed date gives equal files an equal checksum on every worker.
                member = zipfile.ZipInfo(path.name)
                archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
        return buffer.getvalue()
