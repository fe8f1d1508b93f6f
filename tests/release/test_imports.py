"""The import rules of docs/internals/architecture.md."""

import ast
import importlib.util
import subprocess
import sys

import pytest

import sglang_scheduler
from tests.support.paths import ROOT

SOURCE = ROOT / "python"
SERVER = "sglang_ref_server"
KIT = [f"{SERVER}.testing", f"{SERVER}.pytest_plugin"]
HEAVY = {"torch", "numpy", "transformers", "tokenizers", "huggingface_hub"}
# Who, what it may not import, and the exceptions to "who".
RULES = [
    ("sglang_scheduler", [SERVER, "torch", "transformers"], []),
    (SERVER, ["torch", "safetensors", "transformers", "triton"], [f"{SERVER}.model"]),
    (SERVER, [f"{SERVER}.model"], [f"{SERVER}.model", f"{SERVER}.assemble"]),
    (
        SERVER,
        ["grpc", "google", "sglang_scheduler.proto", f"{SERVER}.rpc"],
        [f"{SERVER}.rpc", f"{SERVER}.app"],
    ),
    (f"{SERVER}.engine", [f"{SERVER}.config", f"{SERVER}.worker"], []),
    (SERVER, [*KIT, "pytest"], KIT),
]


def within(name, packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def imports():
    for path in SOURCE.glob("*/**/*.py"):
        parts = path.relative_to(SOURCE).with_suffix("").parts[1:]
        package, module = ".".join(parts[:-1]), ".".join(parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from ((module, f"{base}.{alias.name}") for alias in node.names)


def loaded_by(module):
    code = f"import sys, {module}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize(("who", "forbidden", "exempt"), RULES)
def test_imports_point_one_way(who, forbidden, exempt):
    own = [pair for pair in imports() if within(pair[0], [who]) and not within(pair[0], exempt)]
    assert own
    assert [pair for pair in own if within(pair[1], forbidden)] == []


def parts_of_the_client_in(is_importer):
    taken = {name for module, name in imports() if is_importer(module)}
    return {name.split(".")[1] for name in taken if name.startswith("sglang_scheduler.")}


def test_the_server_takes_only_text_errors_rules_and_stubs_from_the_client():
    parts = parts_of_the_client_in(lambda name: within(name, [SERVER]) and not within(name, KIT))
    assert parts - {"script"} == {"errors", "proto", "text"}


def test_the_testing_kit_takes_only_public_names_from_the_client():
    parts = parts_of_the_client_in(lambda name: within(name, KIT))
    assert parts and parts <= set(sglang_scheduler.__all__)


@pytest.mark.parametrize("module", KIT)
def test_the_testing_kit_loads_no_grpc_until_it_is_used(module):
    assert {"grpc", "google.protobuf", *HEAVY}.isdisjoint(loaded_by(module))


@pytest.mark.parametrize("module", ["sglang_scheduler", f"{SERVER}.app"])
def test_importing_loads_nothing_heavy(module):
    assert HEAVY.isdisjoint(loaded_by(module))
