"""Who may call, on any of a worker's ports: TLS, and the API keys."""

import hmac
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from ..config import ServerConfig, StartupError
from ..worker.hosts import LOOPBACK


@dataclass(frozen=True, slots=True)
class Tls:
    """The PEM files' contents, and a server's context that is made of them."""

    chain: bytes
    private_key: bytes = field(repr=False)
    client_roots: bytes | None  # With these, a caller needs a certificate.
    peer_roots: bytes | None  # A decode worker trusts these for its prefill peers.
    context: ssl.SSLContext


@dataclass(frozen=True, slots=True)
class Access:
    tls: Tls | None
    api_key: str | None = field(repr=False)
    admin_api_key: str | None = field(repr=False)

    def missing_key(self, authorization: str, *, changes_server: bool) -> str | None:
        """Name the key that a caller with this header lacks. The admin key opens everything."""
        if _bears(authorization, self.admin_api_key):
            return None
        if changes_server and self.admin_api_key is not None:
            return "admin API key"
        return None if self.api_key is None or _bears(authorization, self.api_key) else "API key"


def _bears(authorization: str, key: str | None) -> bool:
    scheme, _, given = authorization.partition(" ")
    if key is None or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.encode(errors="surrogatepass"), key.encode())


def read_access(config: ServerConfig) -> Access:
    key = _key("--api-key", config.api_key)
    admin_key = _key("--admin-api-key", config.admin_api_key)
    if config.enable_admin and not (key or admin_key) and config.host not in LOOPBACK:
        problem = "needs --api-key or --admin-api-key when --host is not a loopback address"
        raise StartupError(f"--enable-admin {problem}")
    return Access(_tls(config), key, admin_key)


def _key(flag: str, key: str | None) -> str | None:
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise StartupError(f"{flag} must be printable ASCII, with no space at either end")
    return key


def _tls(config: ServerConfig) -> Tls | None:
    if not (config.tls_cert and config.tls_key):
        given = (config.tls_cert, config.tls_key, config.tls_client_ca, config.tls_peer_ca)
        if any(each is not None for each in given):
            raise StartupError("TLS needs both --tls-cert and --tls-key")
        return None
    chain, private = _read("--tls-cert", config.tls_cert), _read("--tls-key", config.tls_key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:  # gRPC would only say that it cannot bind.
        paths = map(os.path.expanduser, (config.tls_cert, config.tls_key))
        context.load_cert_chain(next(paths), next(paths), b"")
    except OSError:
        problem = "must be a PEM certificate and its own unencrypted PEM key"
        raise StartupError(f"--tls-cert and --tls-key {problem}") from None
    clients = _trust("--tls-client-ca", config.tls_client_ca, context)
    context.verify_mode = ssl.CERT_NONE if clients is None else ssl.CERT_REQUIRED
    peers = _trust("--tls-peer-ca", config.tls_peer_ca, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    return Tls(chain, private, clients, peers or clients, context)


def _read(flag: str, path: str) -> bytes:
    try:
        return Path(os.path.expanduser(path)).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise StartupError(f"{flag} {path!r}: {error.strerror}") from None


def _trust(flag: str, path: str | None, context: ssl.SSLContext) -> bytes | None:
    """Add a file's roots to the context, which checks them, and return them."""
    if path is None:
        return None
    roots = _read(flag, path)
    try:
        context.load_verify_locations(cadata=roots.decode("ascii", "ignore") or " ")
    except (OSError, ValueError):
        raise StartupError(f"{flag} {path!r} holds no PEM certificate") from None
    return roots
