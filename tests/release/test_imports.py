"""The import rules of docs/internals/architecture.md."""

import ast
import functools
import graphlib
import importlib.util
import operator
import subprocess
import sys

import pytest

import sglang_scheduler
from tests.support.paths import ROOT

SOURCE = ROOT / "python"
SERVER = "sglang_ref_server"
KIT = [f"{SERVER}.testing", f"{SERVER}.pytest_plugin"]
HEAVY = {"torch", "re2", "numpy", "transformers", "tokenizers", "huggingface_hub"}
WIRE = ["grpc", "google", "sglang_scheduler.proto", f"{SERVER}.rpc"]
# Each rule has an importer, what it may not import, and the parts of it that are exempt.
RULES = [
    ("sglang_scheduler", [SERVER, "torch", "transformers"], []),
    (SERVER, ["torch", "safetensors", "transformers", "triton"], [f"{SERVER}.model"]),
    (SERVER, [f"{SERVER}.model"], [f"{SERVER}.model", f"{SERVER}.assemble"]),
    (SERVER, WIRE, [f"{SERVER}.rpc", f"{SERVER}.app"]),
    (SERVER, ["aiohttp"], [f"{SERVER}.http"]),
    (SERVER, [f"{SERVER}.http"], [f"{SERVER}.http", f"{SERVER}.app"]),
    (f"{SERVER}.worker", [f"{SERVER}.front_end"], []),
    (f"{SERVER}.engine", [f"{SERVER}.config", f"{SERVER}.worker"], []),
    (f"{SERVER}.worker", WIRE, []),
    (f"{SERVER}.rpc", [f"{SERVER}.engine.{name}" for name in ("loop", "scheduler")], []),
    ("sglang_scheduler.text", [*WIRE, "sglang_scheduler._wire"], []),
    (SERVER, [*KIT, "pytest"], KIT),
]


def within(name, packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


@functools.cache
def imports():
    """Every import, also inside functions, as the importer and the name that it takes."""
    return list(_imports())


def _imports():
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


def circle_in(pairs, modules):
    """Finds children of one package, be they modules or folders, that import each other."""
    graph = graphlib.TopologicalSorter()
    for importer, name in pairs:
        parent = name.rpartition(".")[0]
        candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
        if (imported := next(filter(modules.__contains__, candidates), importer)) != importer:
            first, second = importer.split("."), imported.split(".")
            depth = list(map(operator.eq, first, second)).index(False) + 1
            graph.add(".".join(first[:depth]), ".".join(second[:depth]))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


def test_there_is_no_import_circle():
    paths = [*SOURCE.glob("*/**/*.py"), *SOURCE.glob("*/**/*.pyi")]
    modules = {".".join(path.relative_to(SOURCE).with_suffix("").parts[1:]) for path in paths}
    assert circle_in(imports(), modules) is None


def test_a_circle_between_folders_is_found_though_no_module_is_in_one():
    pairs = [("p.a.one", "p.b.one.name"), ("p.b.two", "p.a.two")]
    modules = {"p.a.one", "p.a.two", "p.b.one", "p.b.two"}
    assert circle_in(pairs, modules) == {"p.a", "p.b"}
    assert circle_in(pairs[1:], modules) is None


def test_the_worker_loads_no_grpc_and_no_protobuf():
    assert {"grpc", "google.protobuf"}.isdisjoint(loaded_by(f"{SERVER}.worker.worker"))


def parts_of_the_client_in(is_importer):
    taken = {name for module, name in imports() if is_importer(module)}
    return {name.split(".")[1] for name in taken if name.startswith("sglang_scheduler.")}


def test_the_server_takes_only_text_errors_file_formats_and_stubs_from_the_client():
    parts = parts_of_the_client_in(lambda name: within(name, [SERVER]) and not within(name, KIT))
    shared = {"_protobuf_fields", "_recording", "_timing_profile"}
    assert parts - {"script"} == {"errors", "proto", "text", *shared}


def test_the_testing_kit_takes_only_public_names_from_the_client():
    parts = parts_of_the_client_in(lambda name: within(name, KIT))
    assert parts and parts <= set(sglang_scheduler.__all__)


@pytest.mark.parametrize("module", KIT)
def test_the_testing_kit_loads_no_grpc_until_it_is_used(module):
    assert {"grpc", "google.protobuf", *HEAVY}.isdisjoint(loaded_by(module))


@pytest.mark.parametrize("module", ["sglang_scheduler", f"{SERVER}.app"])
def test_importing_loads_nothing_heavy(module):
    assert HEAVY.isdisjoint(loaded_by(module))
