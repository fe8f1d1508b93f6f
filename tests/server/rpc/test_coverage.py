"""Every RPC and request field is named by the `shows` mark of a test that shows its effect."""

import ast
from collections import Counter

from sglang_scheduler.proto.sglang import sglang_scheduler_pb2 as pb
from tests.support.paths import ROOT

TESTS = ROOT / "tests"
# The schema says of each that it changes nothing on the server.
INFORMATIONAL = {
    "GenerateRequest.timestamp",
    "TokenizedInput.original_text",
    "MultimodalInputs.modalities",
    "SamplingParams.skip_special_tokens",
    "SamplingParams.spaces_between_special_tokens",
    "SamplingParams.no_stop_trim",
    "EmbedRequest.sampling_params",
}


def fields_of(message):
    for field in message.fields:
        yield f"{message.name}.{field.name}"
        inner = field.message_type
        if inner and inner.GetOptions().map_entry:
            inner = inner.fields_by_name["value"].message_type
        if inner and not inner.full_name.startswith("google."):
            yield from fields_of(inner)


def marked():
    for path in TESTS.rglob("test_*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_test = isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
            for mark in node.decorator_list if is_test else ():
                if ast.unparse(mark).startswith("pytest.mark.shows("):
                    yield from (argument.value for argument in mark.args)


def test_every_rpc_and_request_field_has_a_test():
    methods = pb.DESCRIPTOR.services_by_name["SglangScheduler"].methods
    fields = {name for method in methods for name in fields_of(method.input_type)}
    names = fields | {method.name for method in methods}
    # A mark may leave out the message where only one has such a field.
    counts = Counter(name.rpartition(".")[2] for name in names)
    full = {short: name for name in names if counts[short := name.rpartition(".")[2]] == 1}
    shown = {full.get(name, name) for name in marked()}
    assert sorted(shown ^ (names - INFORMATIONAL)) == []
