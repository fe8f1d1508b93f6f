"""vLLM's sequential prefill and decode: the first reply tells the decode worker where the KV is."""

import socket
import urllib.parse
import uuid
from collections.abc import Callable
from typing import Any

from ...config import ServerConfig
from ...worker import checks, limits
from ...worker.errors import invalid
from ...worker.generation.params import Decode, Prefill

_ROLES = {"do_remote_decode": "prefill", "do_remote_prefill": "decode"}


class TransferCodec:
    """Reads the transfer that a request asks for, and tells where a prefill worker's KV is."""

    def __init__(
        self, config: ServerConfig, bootstrap_port: int | None, on_unused: Callable[[str], None]
    ) -> None:
        """A plain worker calls `on_unused` with the field that asks it for a transfer."""
        self._is_disaggregated, self._on_unused = config.is_disaggregated, on_unused
        self._mode, self._host = config.disaggregation_mode, config.host.strip("[]")
        if self._host in ("0.0.0.0", "::", ""):
            self._host = socket.gethostname()
        self._port = bootstrap_port
        self.engine_id = uuid.uuid4().hex if config.is_disaggregated else ""

    def decode(self, field: str, params: dict[str, Any]) -> Prefill | Decode | None:
        if not params:
            return None
        if not self._is_disaggregated:
            self._on_unused(field)
            return None
        if _ROLES.keys().isdisjoint(params):
            raise invalid(field, f"must have {' or '.join(_ROLES)}")
        roles = [role for flag, role in _ROLES.items() if params.get(flag)]
        if not roles:
            return None
        if roles != [self._mode]:
            raise invalid(field, f"needs --disaggregation-mode {' and '.join(roles)}")
        room, room_field = _get(field, params, "transfer_id", ""), f"{field}.transfer_id"
        checks.count(room_field, len(room), limits.NAME_CHARS, "characters")
        if self._mode == "prefill":
            return Prefill(room=room or uuid.uuid4().hex, room_field=room_field, awaits_peer=False)
        host, port = _address(field, params)
        return Decode(
            room=room,
            host=host,
            host_field=f"{field}.remote_host",
            port=port,
            port_field=f"{field}.remote_port",
            scores_prompt=True,
        )

    def directions(self, transfer: Prefill) -> dict[str, Any]:
        """Return the parameters that lead a decode worker to this request's KV."""
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_host": self._host,
            "remote_port": self._port,
            "remote_engine_id": self.engine_id,
            "transfer_id": transfer.room,
        }


def _address(field: str, params: dict[str, Any]) -> tuple[str, int]:
    if not (url := _get(field, params, "remote_bootstrap_addr", "")):
        port = _get(field, params, "remote_port", 0)
        return _get(field, params, "remote_host", ""), max(min(port, 2**32), -1)
    try:
        parts = urllib.parse.urlsplit(url if "//" in url else f"//{url}")
        return parts.hostname or "", parts.port or 0
    except ValueError:
        raise invalid(f"{field}.remote_bootstrap_addr", "must be a host and a port") from None


def _get(field: str, params: dict[str, Any], key: str, default: str | int) -> Any:
    value = default if params.get(key) is None else params[key]
    if type(value) is not type(default) or not str(value).isprintable():
        kind = "a whole number" if isinstance(default, int) else "printable text"
        raise invalid(f"{field}.{key}", f"must be {kind}")
    return value
