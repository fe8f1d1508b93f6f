"""vLLM's sequential prefill and decode: the first reply tells the decode worker where the KV is."""

import json
import socket
import urllib.parse
import uuid
from typing import Any

from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....config import ServerConfig
from ....worker import checks, limits
from ....worker.errors import invalid
from ....worker.generation.params import Decode, Prefill
from ...ignored import IgnoredFields

_JSON, _TYPED = "kv_transfer_params_json", "kv_transfer_params"
_ROLES = {"do_remote_decode": "prefill", "do_remote_prefill": "decode"}


class TransferCodec:
    """Reads the transfer that a request asks for, and writes where a prefill worker's KV is."""

    def __init__(
        self, config: ServerConfig, bootstrap_port: int | None, ignored: IgnoredFields
    ) -> None:
        self._is_disaggregated, self._ignored = config.is_disaggregated, ignored
        self._mode, self._host = config.disaggregation_mode, config.host.strip("[]")
        if self._host in ("0.0.0.0", "::", ""):
            self._host = socket.gethostname()
        self._port = bootstrap_port
        self.engine_id = uuid.uuid4().hex if config.is_disaggregated else ""

    def decode(self, message: pb.GenerateRequest) -> Prefill | Decode | None:
        field, params = _params(message)
        if not params:
            return None
        if not self._is_disaggregated:
            self._ignored.note(field)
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

    def add_directions(self, complete: pb.GenerateComplete, transfer: Prefill) -> None:
        place: dict[str, Any] = {"remote_host": self._host, "remote_port": self._port}
        flags = {"do_remote_prefill": True, "do_remote_decode": False}
        params = flags | place | {"remote_engine_id": self.engine_id, "transfer_id": transfer.room}
        complete.kv_transfer_params.CopyFrom(pb.KvTransferParams(**place))
        complete.kv_transfer_params_json = json.dumps(params)


def _params(message: pb.GenerateRequest) -> tuple[str, dict[str, Any]]:
    if message.HasField("kv_transfer_params_json"):
        text = message.kv_transfer_params_json
        checks.count(_JSON, len(text), limits.CUSTOM_PARAMS_BYTES, "characters")
        try:
            params = json.loads(text)
        except (ValueError, RecursionError):
            params = None
        if not isinstance(params, dict):
            raise invalid(_JSON, "must be a JSON object")
        return _JSON, params
    if not message.HasField("kv_transfer_params"):
        return _TYPED, {}
    typed = message.kv_transfer_params
    if not (typed.remote_host and 0 < typed.remote_port < 2**16):
        raise invalid(_TYPED, "needs a remote_host, and a remote_port from 1 to 65535")
    place = {"remote_host": typed.remote_host, "remote_port": typed.remote_port}
    return _TYPED, {"do_remote_prefill": True, **place}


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
