"""The server's log: one line a record, with no traceback unless the level is debug."""

import logging
import traceback
from pathlib import Path
from typing import Any

PACKAGE = logging.getLogger("sglang_ref_server")


class _Formatter(logging.Formatter):
    """Puts each record on one line unless the level is debug, and masks the API keys."""

    def __init__(self, *secrets: str | None) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        # One key may be a part of the other.
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if not PACKAGE.isEnabledFor(logging.DEBUG):
            text = ": ".join(text.splitlines())
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def formatException(self, ei: Any) -> str:
        if PACKAGE.isEnabledFor(logging.DEBUG):
            return super().formatException(ei)
        kind, error, trace = ei
        places = [f" ({Path(at.filename).name}:{at.lineno})" for at in traceback.extract_tb(trace)]
        return f"{kind.__name__}: {error!s:.500}{''.join(places[-1:])}"


def configure(level: str, *secrets: str | None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(*secrets))
    logging.basicConfig(handlers=[handler])
    PACKAGE.setLevel(level.upper())
