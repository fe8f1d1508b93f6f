"""Reading the URLs that callers name: images, and weights."""

import base64
import binascii
import contextlib
import http.client
import time
import urllib.parse
import urllib.request
from collections.abc import Generator

from . import checks, limits
from .errors import invalid, quote

_FETCH_TIMEOUT_S = 10.0


def check_image_url(field: str, url: str, *, allow_remote: bool) -> None:
    scheme = url[:8].lower()
    if scheme.startswith(("http://", "https://")):
        if not allow_remote:
            raise invalid(field, "only data URLs are read, unless --allow-remote-media is set")
    elif not scheme.startswith("data:"):
        raise invalid(field, f"{quote(url)} is not a data, http or https URL")


def read_image_url(field: str, url: str) -> bytes:
    """The URL must have passed `check_image_url`. This function blocks."""
    data = _decode(field, url) if url[:5].lower() == "data:" else _fetch(field, url)
    checks.count(field, len(data), limits.IMAGE_BYTES, "bytes in one image")
    return data


def _decode(field: str, url: str) -> bytes:
    header, _, body = url.partition(",")
    data = urllib.parse.unquote_to_bytes(body)
    if not header.lower().endswith(";base64"):
        return data
    try:
        # The text may lack its padding, or be wrapped into lines.
        return base64.b64decode(data + b"==", altchars=b"-_")
    except binascii.Error as error:
        raise invalid(field, f"a data URL is not valid base64: {error}") from None


def _fetch(field: str, url: str) -> bytes:
    data = bytearray()
    with contextlib.closing(fetch(field, url, _FETCH_TIMEOUT_S)) as pieces:
        while len(data) <= limits.IMAGE_BYTES and (piece := next(pieces, None)):
            data += piece
    return bytes(data)


def fetch(field: str, url: str, timeout_s: float) -> Generator[bytes, None, None]:
    # The opener is built by hand, since the default one would follow a redirect to FTP.
    opener = urllib.request.OpenerDirector()
    for name in ("HTTP", "HTTPS", "HTTPRedirect", "HTTPDefaultError", "Unknown"):
        opener.add_handler(getattr(urllib.request, f"{name}Handler")())
    opener.add_handler(urllib.request.HTTPErrorProcessor())
    deadline = time.monotonic() + timeout_s
    try:
        with opener.open(url, timeout=_FETCH_TIMEOUT_S) as reply:
            while piece := reply.read1(1 << 20):
                yield piece
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {timeout_s:g} s")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise invalid(field, f"cannot fetch {quote(url)}: {quote(str(error))}") from None
