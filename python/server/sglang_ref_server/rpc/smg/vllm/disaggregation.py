"""vLLM's sequential prefill and decode: the first's reply tells the second where the KV is."""

import json
import socket
import urllib.parse
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....engine.events import Update
from ....worker import checks, limits
from ....worker.errors import invalid
from ....worker.generation.pending import PendingRequest
from ....worker.worker import Site

_JSON, _TYPED = "kv_transfer_params_json", "kv_transfer_params"
_ROLES = {"do_remote_decode": "prefill", "do_remote_prefill": "decode"}


class Transfers:
    def __init__(self, site: Site) -> None:
        self._site = site
        config = site.deployment.config
        self._mode, self._host = config.disaggregation_mode, config.host.strip("[]")
        if self._host in ("0.0.0.0", "::", ""):
            self._host = socket.gethostname()
        self.engine_id = uuid.uuid4().hex if config.is_disaggregated else ""

    def run(
        self, message: pb.GenerateRequest, directions: pb.GenerateComplete, order: PendingRequest
    ) -> AsyncGenerator[Update, None]:
        """A prefill worker fills `directions` with what it adds to each complete."""
        field, params = _params(message)
        roles = [role for flag, role in _ROLES.items() if params.get(flag)]
        if not roles:
            return self._site.worker.run(order)
        if roles != [self._mode]:
            raise invalid(field, f"needs --disaggregation-mode {' and '.join(roles)}")
        room, handoff = _get(field, params, "transfer_id", ""), self._site.handoff
        checks.count(f"{field}.transfer_id", len(room), limits.NAME_CHARS, "characters")
        if self._mode == "decode":
            host, port = _address(field, params)
            peer = handoff.peer(f"{field}.remote_host", host, f"{field}.remote_port", port)
            return handoff.decode(order, peer, room)
        room = room or uuid.uuid4().hex
        directions.CopyFrom(self._directions(room))
        return handoff.prefill(f"{field}.transfer_id", order, room, awaits_peer=False)

    def _directions(self, room: str) -> pb.GenerateComplete:
        place: dict[str, Any] = {"remote_host": self._host, "remote_port": self._site.handoff.port}
        flags = {"do_remote_prefill": True, "do_remote_decode": False}
        params = flags | place | {"remote_engine_id": self.engine_id, "transfer_id": room}
        typed = pb.KvTransferParams(**place)
        return pb.GenerateComplete(
            kv_transfer_params=typed, kv_transfer_params_json=json.dumps(params)
        )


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
        if params and _ROLES.keys().isdisjoint(params):
            raise invalid(_JSON, f"must have {' or '.join(_ROLES)}")
        return _JSON, params
    typed, is_sent = message.kv_transfer_params, message.HasField("kv_transfer_params")
    place = {"remote_host": typed.remote_host, "remote_port": typed.remote_port}
    return _TYPED, {"do_remote_prefill": is_sent, **place}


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
