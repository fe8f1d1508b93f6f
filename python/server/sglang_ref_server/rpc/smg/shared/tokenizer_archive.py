"""The tokenizer's files as the ZIP that GetTokenizer sends."""

import hashlib
import io
import zipfile
from collections.abc import AsyncGenerator
from functools import partial
from pathlib import Path

from sglang_scheduler.proto.sglang import common_pb2

from ....cancellation import stop_if_cancelled
from ....checkpoint.files import TOKENIZER_FILES
from ....worker import executors
from ....worker.deployment import Deployment
from ....worker.errors import CallError, ErrorKind, backend_errors

_PIECE_BYTES = 64 << 10


class TokenizerArchive:
    """Packs the files when they are first asked for, and keeps the result.

    Only the one thread of its pool changes it, so callers who come together share the work.
    """

    def __init__(self, deployment: Deployment) -> None:
        self._folder, self._pool = deployment.tokenizer_folder, deployment.executors.archives
        self._packed: tuple[bytes, str] | None = None

    async def send(
        self, _: common_pb2.GetTokenizerRequest
    ) -> AsyncGenerator[common_pb2.GetTokenizerChunk, None]:
        if self._folder is None:
            raise CallError(ErrorKind.WRONG_STATE, "the model has no tokenizer")
        with backend_errors("GetTokenizer"):
            pack = partial(self._pack_once, self._folder)
            archive, digest = self._packed or await executors.run(self._pool, pack)
        for start in range(0, len(archive), _PIECE_BYTES):
            end = start + _PIECE_BYTES
            checksum = digest if end >= len(archive) else ""
            yield common_pb2.GetTokenizerChunk(data=archive[start:end], sha256=checksum)

    def _pack_once(self, folder: Path) -> tuple[bytes, str]:
        if self._packed is None:
            archive = _pack(folder)
            self._packed = archive, hashlib.sha256(archive).hexdigest()
        return self._packed


def _pack(folder: Path) -> bytes:
    paths = {path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(filter(Path.is_file, paths)):
            stop_if_cancelled()
            # ZipInfo's fixed date gives equal files an equal checksum on every worker.
            member = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
