"""The two fields in which this schema carries KV transfer parameters."""

import json
from typing import Any

from sglang_scheduler.proto.vllm import vllm_engine_pb2 as pb

from ....worker import checks, limits
from ....worker.errors import invalid

_JSON, _TYPED = "kv_transfer_params_json", "kv_transfer_params"


def write_params(complete: pb.GenerateComplete, params: dict[str, Any]) -> None:
    complete.kv_transfer_params.remote_host = params["remote_host"]
    complete.kv_transfer_params.remote_port = params["remote_port"]
    complete.kv_transfer_params_json = json.dumps(params)


def read_params(message: pb.GenerateRequest) -> tuple[str, dict[str, Any]]:
    """Return the field that the request uses, and its parameters."""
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
