"""The import rules of docs/architecture.md."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "python"
SERVER = "sglang_ref_server"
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
    (f"{SERVER}.engine", [f"{SERVER}.config", f"{SERVER}.deployment"], []),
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


@pytest.mark.parametrize(("who", "forbidden", "exempt"), RULES)
def test_imports_point_one_way(who, forbidden, exempt):
    own = [pair for pair in imports() if within(pair[0], [who]) and not within(pair[0], exempt)]
    assert own
    assert [pair for pair in own if within(pair[1], forbidden)] == []


def test_the_server_takes_only_text_errors_and_stubs_from_the_client():
    taken = {name for module, name in imports() if within(module, [SERVER])}
    parts = {name.split(".")[1] for name in taken if within(name, ["sglang_scheduler"])}
    assert parts == {"errors", "proto", "text"}


@pytest.mark.parametrize("module", ["sglang_scheduler", f"{SERVER}.app"])
def test_importing_loads_nothing_heavy(module):
    heavy = {"torch", "numpy", "transformers", "tokenizers", "huggingface_hub"}
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert heavy.isdisjoint(loaded)
