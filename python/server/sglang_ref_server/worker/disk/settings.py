"""Where the tier on disk lies and how large it may grow, in SGLang's words."""

import json
import logging
import os
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from ...backend import InputError
from .. import checks, limits
from ..control.paths import confine
from ..deployment import Deployment
from ..errors import invalid, quote
from .folder import PageFolder, disk_bytes
from .page_file import OVERHEAD_BYTES

_log = logging.getLogger(__name__)

_DEFAULT_SIZE = "10Gi"
_UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "": 1}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)([kMGT]|[KMGT]i|)")
# These keys only tune SGLang's speed.
_TUNING = re.compile(
    "prefetch_(threshold|timeout_(base|per_ki_token|max))|hicache_storage_pass_prefix_keys"
    "|eviction_ratio|enable_metadata_cache|metadata_ttl"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class DiskSettings:
    extra_config: str | None  # This is a JSON object, as it was given.
    writes_through: bool  # If unset, a page is written only when it would otherwise be lost.


def open_folder(deployment: Deployment, extra_config: str | None, field: str) -> PageFolder:
    """Check the settings, and make the folder ready. This blocks."""
    values, capacity = _parse(extra_config or "{}", field), deployment.capacity
    page_bytes = capacity.page_size * capacity.token_bytes
    max_bytes = _max_bytes(values, f"{field}: max_size", disk_bytes(page_bytes + OVERHEAD_BYTES))
    field = f"{field}: file_storage_path"
    try:
        folder = PageFolder(_path(values, field, deployment.allowed_paths), max_bytes, page_bytes)
        folder.prepare()
    except (InputError, OSError, UnicodeError) as error:
        raise invalid(field, str(error)) from None
    return folder


def _parse(text: str, field: str) -> dict[str, Any]:
    checks.count(field, len(text), limits.DISK_CONFIG_CHARS, "characters")
    try:
        values = dict(json.loads(text).items())
    except (ValueError, AttributeError, RecursionError):
        raise invalid(field, "must be a JSON object") from None
    for key in sorted(values.keys() - {"file_storage_path", "max_size"}):
        if not _TUNING.fullmatch(key):
            raise invalid(field, f"{quote(key)} is not supported by this server")
        _log.warning("ignoring %s in %s, since it changes no answer", key, field)
    return values


def _path(values: dict[str, Any], field: str, allowed: tuple[Path, ...]) -> Path:
    if not isinstance(name := values.get("file_storage_path"), str | None):
        raise invalid(field, "must be a string")
    # In SGLang the variable outranks the folder's key, but not the size's.
    name = os.environ.get("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR") or name
    return confine(name or os.fspath(allowed[0] / "hicache"), allowed)


def _max_bytes(values: dict[str, Any], field: str, least: int) -> int:
    if (given := values.get("max_size")) is None:
        given = os.environ.get("SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE") or _DEFAULT_SIZE
    if (parts := _SIZE.fullmatch(str(given).strip())) is None:
        raise invalid(field, f"must be a size such as 500M or 2Gi, got {quote(str(given))}")
    if (size := int(Decimal(parts[1]) * _UNITS[parts[2]])) < least:
        raise invalid(field, f"must be at least {least}, which one page takes, got {size}")
    return size
