"""The checks know no protocol, so another protocol needs only an adapter."""

import ast
import contextlib
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest
from google.protobuf.message import Message

from sglang_scheduler import SchedulerClient
from sglang_scheduler._conformance import checks, replies, requests, runner, samples, target
from sglang_scheduler._conformance.adapters import dialect, interface
from sglang_scheduler._conformance.adapters.registry import ADAPTERS
from sglang_scheduler._conformance.calls import Call
from sglang_scheduler._transport import Endpoint
from sglang_scheduler._wire.dialects import DIALECTS
from tests.client.conformance.running import CHECKS
from tests.client.conformance.unrelated_protocol import UnrelatedAdapter, serve_unrelated

pytestmark = pytest.mark.thorough

CHECKER = Path(checks.__file__).parents[1]
NEUTRAL_MODULES = {"calls", "load", "replies", "requests", "samples", "target", "verdicts"}


def wire_names():
    """Every field of every protocol, and the methods that only a protobuf message has."""
    names = {name for name in vars(Message) if name[0].isupper()}
    for adapter in (each for each in ADAPTERS.values() if hasattr(each, "stubs")):
        stubs = importlib.import_module(f"sglang_scheduler.proto.{adapter.stubs}")
        for message in stubs.DESCRIPTOR.message_types_by_name.values():
            names |= set(message.fields_by_name)
    return names


def own_names():
    """Some of the checker's attributes, such as `prompt_tokens`, are also names of fields."""
    classes = [Call, dict]
    for module in (replies, requests, samples, target, dialect, interface):
        members = inspect.getmembers(module, inspect.isclass)
        classes += [each for _, each in members if each.__module__ == module.__name__]
    # `dir` misses the attributes that a call, a target and a tokenizer set on themselves.
    own = {"code", "details", "adapter", "endpoint", "eos_token_id"}
    return {name for each in classes for name in dir(each)} | own


def imports_of(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def traces_of_a_protocol(source):
    allowed = tuple(f"sglang_scheduler._conformance.{name}." for name in NEUTRAL_MODULES)
    ours = [name for name in imports_of(source) if name.startswith(("sglang", "google"))]
    attributes = {n.attr for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Attribute)}
    return [
        *re.findall(r"(?i)sglang(?!_scheduler)|vllm|smg|rc[02]", source),
        *(name for name in ours if not name.startswith(allowed)),
        *(attributes & wire_names() - own_names()),
    ]


def test_no_check_names_a_protocol_imports_a_stub_or_reads_a_message():
    files = list((CHECKER / "checks").glob("*.py"))
    assert len(files) > len({name.partition("/")[0] for name in CHECKS})
    found = {file.name: traces_of_a_protocol(file.read_text("utf-8")) for file in files}
    assert {name: traces for name, traces in found.items() if traces} == {}


@pytest.mark.parametrize(
    "line",
    [
        "target.dialect.name == 'vllm'",
        "from sglang_scheduler.proto import admin",
        "from google.protobuf.empty_pb2 import Empty",
        "from sglang_scheduler._conformance.adapters.registry import ADAPTERS",
        "reply.output_logprobs",
        "reply.HasField('complete')",
    ],
)
def test_that_rule_finds_each_kind_of_trace(line):
    assert traces_of_a_protocol(line)


def test_the_checker_borrows_no_wire_code_from_the_client():
    names = {n for file in CHECKER.rglob("*.py") for n in imports_of(file.read_text("utf-8"))}
    parts = {name.split(".")[1] for name in names if name.startswith("sglang_scheduler.")}
    assert parts == {"_conformance", "_transport", "errors", "proto", "text"}


def test_every_protocol_of_the_client_has_an_adapter():
    assert ADAPTERS.keys() == DIALECTS.keys()


def run_on_unrelated(sim, adapter, only):
    settings = target.Settings(tolerance=0.001, flush_cache=True)
    with serve_unrelated(sim.address) as address, SchedulerClient(sim.address) as client:
        server = target.Target(
            Endpoint(address, False, None, 0), adapter, settings, client.tokenizer
        )
        with contextlib.closing(server):
            server.reach()
            chosen = runner.select(list(CHECKS.values()), only, ())
            return {each.name: runner.run(each, server) for each in chosen}


def test_an_unrelated_protocol_needs_only_an_adapter(sim):
    results = run_on_unrelated(sim, UnrelatedAdapter, ["*"])
    failed = {name for name, result in results.items() if result.outcome == "failed"}
    # These checks want a refusal as a status, which the protocol does not give.
    assert failed == {
        "limits/long-prompt-is-refused",
        "validation/status-is-invalid-argument",
        "constraints/dangling-reference-is-refused",
        "constraints/bad-regex-is-refused",
    }
    passed = {name for name, result in results.items() if result.outcome == "passed"}
    assert len(passed) >= 70
    assert passed >= {"stream/options-combine", "usage/chunks-count-their-tokens", "stops/eos"}
    reasons = {
        "parallel/samples-differ": "support for n",
        "scoring/covers-the-prompt": "support for scoring",
        "transport/large-request-is-read": "support for padding",
        "text/agrees-with-the-ids": "text in its replies",
        "batch/bad-item-harms-no-other": "request of several prompts",
        "info/special-tokens-are-real": "enders",
        "info/loads-add-up": "call that reports loads",
    }
    for name, lacking in reasons.items():
        assert results[name].outcome == "skipped"
        assert results[name].message == f"the made-up protocol has no {lacking}"


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("refuses_zero_tokens", "limits/zero-is-not-unset"),
        ("has_raw_logprobs", "logprobs/temperature-rule"),
        ("ignore_eos_disables_stop_tokens", "stops/ignore-eos-rule-for-token-ids"),
        ("chunks_count_running_total", "usage/chunks-count-their-tokens"),
    ],
)
def test_a_server_is_judged_by_its_dialect(sim, rule, name):
    opposite = {rule: not getattr(UnrelatedAdapter.dialect, rule)}

    class Mistaken(UnrelatedAdapter):
        dialect = dataclasses.replace(UnrelatedAdapter.dialect, **opposite)

    assert run_on_unrelated(sim, Mistaken, [name])[name].outcome == "failed"
