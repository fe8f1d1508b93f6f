"""What a server says about itself."""

import hashlib
import io
import json
import re
import zipfile

from google.protobuf.empty_pb2 import Empty
from google.protobuf.wrappers_pb2 import Int32Value, StringValue
from grpc import StatusCode

from sglang_scheduler._conformance.target import Target
from sglang_scheduler._conformance.verdicts import Skipped, equal, expect
from sglang_scheduler.proto.sglang import common_pb2


def check_healthy(target: Target) -> None:
    wire = target.wire
    reply = target.call("HealthCheck", wire.health(), wire.pb.HealthCheckResponse).only_reply()
    expect(reply.healthy, "HealthCheck", "healthy", f"unhealthy: {reply.message}")


def check_standard_health_service(target: Target) -> None:
    # These have the bytes of grpc.health.v1's messages, which the base install lacks.
    for name in ("", target.revision.service):
        call = target.call(
            "Check", StringValue(value=name), Int32Value, service="grpc.health.v1.Health"
        )
        if call.drain().code is StatusCode.UNIMPLEMENTED:
            raise Skipped("the server does not implement grpc.health.v1")
        status = call.only_reply().value
        expect(status == 1, f"the status of service {name!r}", "1 (SERVING)", status)


def check_model_is_named(target: Target) -> None:
    model = target.model
    expect(model.served_model_name or model.model_path, "the model's name or path", "some", "")


def check_input_limit_fits_the_context(target: Target) -> None:
    limit, context = target.model.max_req_input_len, target.model.max_context_length
    expect(0 < limit <= context, "max_req_input_len", f"1 to max_context_length ({context})", limit)


def check_special_tokens_are_real(target: Target) -> None:
    target.need_generation()
    ids, size = list(target.model.eos_token_ids), target.model.vocab_size
    holds = ids and all(0 <= each < size for each in ids)
    expect(holds, "eos_token_ids", f"at least one id, each below vocab_size ({size})", ids)


def check_json_fields_parse(target: Target) -> None:
    for name in ("preferred_sampling_params", "default_sampling_params_json", "id2label_json"):
        text = getattr(target.model, name, "")
        try:
            value = json.loads(text or "{}")
        except (ValueError, RecursionError):
            value = None
        expect(isinstance(value, dict), name, "a JSON object, or nothing", text)


def check_server_state_is_filled(target: Target) -> None:
    state = target.query("GetServerInfo")
    expect(state.server_type, "server_type", "a name", state.server_type)
    expect(state.uptime_seconds > 0, "uptime_seconds", "above 0", state.uptime_seconds)


def check_no_secrets_in_server_args(target: Target) -> None:
    if target.wire.is_vllm:
        raise Skipped("the vllm protocol has no server_args")
    secret = re.compile(r"(^|_)(api_key|password|secret)$")
    shown = [
        name
        for name, value in target.query("GetServerInfo").server_args.fields.items()
        if secret.search(name) and value.string_value.strip("*")
    ]
    equal("the secrets that server_args shows", shown, [])


def check_loads_add_up(target: Target) -> None:
    reply = target.query("GetLoads")
    expect(reply.loads, "loads", "an entry for each rank", [])
    for load in reply.loads:
        equal("num_total_reqs", load.num_total_reqs, load.num_running_reqs + load.num_waiting_reqs)
        expect(0 <= load.token_usage <= 1, "token_usage", "0 to 1", load.token_usage)


def check_tokenizer_bundle_is_intact(target: Target) -> None:
    call = target.call("GetTokenizer", Empty(), common_pb2.GetTokenizerChunk).drain()
    if call.code is StatusCode.FAILED_PRECONDITION:
        raise Skipped("the server has no tokenizer files")
    pieces = call.succeeded()
    data = b"".join(piece.data for piece in pieces)
    digests = [piece.sha256 for piece in pieces[-1:]]
    equal("the last piece's sha256", digests, [hashlib.sha256(data).hexdigest()])
    expect(zipfile.is_zipfile(io.BytesIO(data)), "the bundle", "a ZIP file", data[:16])
