"""Each kind of change to a small API is told as a break, an addition or nothing."""

import importlib.util
import sys

import click
import pytest
from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from tests.release.api import flag_facts, go_facts, proto_facts, python_facts
from tests.release.api.snapshot import ADDITION, BREAK, complaint

PYTHON = """
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict
Mode = Literal["on", "off"]
def ask(a, b, c=1, *, d=2): pass
class Failure(ValueError): pass
class _Base:
    def close(self): pass
class Client(_Base):
    def __init__(self): self.address = 1
    def __enter__(self): pass
@dataclass
class Usage:
    read: int
    written: int = 0
class Options(TypedDict, total=False):
    seed: int
class Pair(NamedTuple):
    left: int
"""
PYTHON_CHANGES = [
    ("def ask", "def _ask", BREAK),
    ("def ask", "async def ask", BREAK),
    ("a, b", "b, a", BREAK),
    ("d=2", "d=2, e", BREAK),
    ("c=1", "c=3", BREAK),
    ("c=1", "c", BREAK),
    ("c=1, *", "*, c=1", BREAK),
    ("b, c=1", "b, /, c=1", BREAK),
    ("c=1", "z=0, c=1", BREAK),
    ("(ValueError)", "(Exception)", BREAK),
    ("def close", "def shut", BREAK),
    ("self.address", "self._address", BREAK),
    ("__enter__", "_enter", BREAK),
    ("written: int = 0", "pass", BREAK),
    ("read: int", "read: int; more: int", BREAK),
    ("@dataclass", "@dataclass(frozen=True)", BREAK),
    ("seed: int", "salt: int", BREAK),
    (", total=False", "", BREAK),
    ("left: int", "left: int; right: int = 0", BREAK),
    (', "off"', "", BREAK),
    ('"off"', '"off", "auto"', ADDITION),
    ("d=2", "d=2, e=3", ADDITION),
    ("written: int = 0", "written: int = 0; more: int = 0", ADDITION),
    ("seed: int", "seed: int; salt: int", ADDITION),
    ("_Base", "_Other", ""),
]
GO = """package p
type Reader interface { Read(n int) error }
type inner struct{}
func (inner) Close() {}
type Client struct { inner; Name string; hidden int }
func (c Client) Ask(a int, b string) {}
func Dial(target string) {}
const ( First = iota; Second )
var ErrGone error
"""
GO_CHANGES = [
    ("Read(n int) error", "Read(n int) error; Seek()", BREAK),
    ("Read(n int) error", "Read(n int) error; seal()", BREAK),
    ("Read(n int)", "Read(n int64)", BREAK),
    ("a int, b string", "b string, a int", BREAK),
    ("target string", "target, key string", BREAK),
    ("func Dial", "func dial", BREAK),
    ("Name string", "Name []byte", BREAK),
    ("inner; ", "", BREAK),
    ("(c Client)", "(c *Client)", BREAK),
    ("; Second", "; Between; Second", BREAK),
    ("ErrGone", "errGone", BREAK),
    ("package p", "package main", BREAK),
    ("hidden int", "Shown int", ADDITION),
    ("; Second", "; Second; Third", ADDITION),
    ("target", "address", ""),
    ("hidden int", "other bool", ""),
]
FLAGS = """[
    Argument(["source"]), Argument(["sink"]),
    Option(["--mode", "-m"], type=Choice(["a", "b"]), default="a", envvar="MODE"),
    Option(["--count"], type=IntRange(0, 9), multiple=True, help="How many."),
]"""
FLAG_CHANGES = [
    ("--count", "--number", BREAK),
    (', "-m"', "", BREAK),
    ('default="a"', 'default="b"', BREAK),
    (', "b"', "", BREAK),
    ("MODE", "STYLE", BREAK),
    ("0, 9", "1, 9", BREAK),
    ("multiple=True", "multiple=False", BREAK),
    ('"source"]), Argument(["sink"', '"sink"]), Argument(["source"', BREAK),
    ("\n]", 'Option(["--new"], required=True)]', BREAK),
    ("\n]", 'Option(["--new"])]', ADDITION),
    ('"b"', '"b", "c"', ADDITION),
    ("How many.", "The count.", ""),
]
PROTO = """file {
    package: "p"
    message_type { name: "M" field { name: "id" number: 1 type: TYPE_INT32 } }
    enum_type { name: "E" value { name: "ZERO" number: 0 } }
    service { name: "S" method { name: "Ask" input_type: ".p.M" output_type: ".p.M" } }
}"""
PROTO_CHANGES = [
    ("number: 1", "number: 2", BREAK),
    ('"id"', '"key"', BREAK),
    ("INT32", "STRING", BREAK),
    ("number: 1", "number: 1 label: LABEL_REPEATED", BREAK),
    ("number: 1", "number: 1 proto3_optional: true", BREAK),
    ("number: 0", "number: 3", BREAK),
    ('"Ask"', '"Ask" server_streaming: true', BREAK),
    ('"S"', '"T"', BREAK),
    ('name: "M"', 'name: "M" field { name: "more" number: 2 type: TYPE_BOOL }', ADDITION),
]


def verdict(facts, source, old, new):
    assert old in source
    before, now = set(facts(source)), set(facts(source.replace(old, new)))
    return complaint(before, now).partition("\n")[0]


@pytest.mark.parametrize(("old", "new", "expected"), PYTHON_CHANGES)
def test_python(old, new, expected, tmp_path_factory, monkeypatch):
    def facts(source):
        path = tmp_path_factory.mktemp("module") / "sample.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location("sample", path)
        monkeypatch.setitem(sys.modules, "sample", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return python_facts.of_module(module)

    assert verdict(facts, PYTHON, old, new) == expected


@pytest.mark.parametrize(("old", "new"), [("server", "worker"), ("\n", "(scope='module')\n")])
def test_fixtures(old, new):
    source = "@pytest.fixture\ndef server(): pass"
    assert verdict(python_facts.of_fixtures, source, old, new) == BREAK


@pytest.fixture(scope="module")
def facts_of_go(tmp_path_factory):
    """Each variant is a package, so that the tool runs once."""
    root = tmp_path_factory.mktemp("go")
    sources = [GO, *(GO.replace(old, new) for old, new, _ in GO_CHANGES)]
    names = {source: f"v{number:02}" for number, source in enumerate(sources)}
    for source, name in names.items():
        (root / name).mkdir()
        (root / name / "p.go").write_text(source)
    facts = go_facts.facts(root)
    return lambda source: [fact[3:] for fact in facts if fact[:3] == names[source]]


@pytest.mark.parametrize(("old", "new", "expected"), GO_CHANGES)
def test_go(old, new, expected, facts_of_go):
    assert verdict(facts_of_go, GO, old, new) == expected


@pytest.mark.parametrize(("old", "new", "expected"), FLAG_CHANGES)
def test_flags(old, new, expected):
    def facts(source):
        command = click.Command("run", params=eval(source, dict(vars(click))))
        return flag_facts.of_command("tool", click.Group(commands=[command]))

    assert verdict(facts, FLAGS, old, new) == expected


@pytest.mark.parametrize(("old", "new", "expected"), PROTO_CHANGES)
def test_protos(old, new, expected):
    def facts(source):
        return proto_facts.of_descriptors(text_format.Parse(source, FileDescriptorSet()))

    assert verdict(facts, PROTO, old, new) == expected
