"""Facts about Python modules. Annotations are left out: their spelling varies with Python."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import textwrap
import typing

import sglang_scheduler
from sglang_ref_server import pytest_plugin, testing

# The command and the stubs have snapshots of their own.
NOT_LIBRARY = ("cli", "proto")
# Only the library builds these, so their constructors are free to change.
HANDED_OUT = ("AsyncJournal", "AsyncStream", "Journal", "Stream", "Worker")
HANDED_OUT += ("Sessions", "AsyncSessions", "Session", "AsyncSession")
PROTOCOLS = "aenter aexit aiter anext bool call contains enter exit getitem iter len next"
SPECIAL_METHODS = {f"__{name}__" for name in PROTOCOLS.split()}


def facts():
    modules = [sglang_scheduler, testing]
    for found in pkgutil.iter_modules(sglang_scheduler.__path__):
        if not found.name.startswith("_") and found.name not in NOT_LIBRARY:
            modules.append(importlib.import_module(f"sglang_scheduler.{found.name}"))
    for module in modules:
        yield from of_module(module)
    yield from of_fixtures(inspect.getsource(pytest_plugin))


def of_fixtures(source):
    for node in ast.parse(source).body:
        for decorator in map(ast.unparse, getattr(node, "decorator_list", [])):
            if decorator.startswith("pytest.fixture") and not node.name.startswith("_"):
                yield f"{node.name} {decorator}"


def of_module(module):
    for name in getattr(module, "__all__", None) or _defined_names(module):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if typing.get_origin(value) is typing.Literal:
            yield from (f"{path} allows {each!r}" for each in typing.get_args(value))
        elif typing.get_origin(value):
            yield f"{path} type alias"
        elif inspect.isclass(value):
            yield from _of_class(path, value, module)
        elif callable(value):
            yield from _of_function(path, value)
        else:
            yield f"{path} = {value!r}"


def _defined_names(module):
    for node in ast.parse(inspect.getsource(module)).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        for name in (getattr(each, "id", getattr(each, "name", "_")) for each in targets):
            if not name.startswith("_"):
                yield name


def _of_class(path, cls, module):
    if hasattr(cls, "__required_keys__"):
        yield f"{path} typed dict, requires ({', '.join(sorted(cls.__required_keys__))})"
        yield from (f"{path}[{key}] key" for key in cls.__required_keys__ | cls.__optional_keys__)
        return
    yield f"{path} class"
    package = cls.__module__.partition(".")[0]
    ours = [each for each in cls.__mro__ if each.__module__.partition(".")[0] == package]
    for base in (base for each in ours for base in each.__bases__):
        if base not in (object, typing.Generic) and _is_public(base, module):
            yield f"{path} is a {base.__name__}"
    members = {name: value for each in reversed(ours) for name, value in vars(each).items()}
    constructor = members.get("__init__", members.get("__new__"))
    if constructor and cls.__name__ not in HANDED_OUT:
        yield from _of_parameters(path, getattr(constructor, "__func__", constructor), skip=1)
    attributes = {name for each in ours for name in _assigned_attributes(each)}
    if dataclasses.is_dataclass(cls):
        attributes |= {field.name for field in dataclasses.fields(cls)}
        yield f"{path} dataclass, {'frozen' if cls.__dataclass_params__.frozen else 'mutable'}"
    if hasattr(cls, "_fields"):  # A new field would break unpacking.
        yield f"{path} unpacks to ({', '.join(cls._fields)})"
    for name in attributes | set(members):
        if not name.startswith("_") or name in SPECIAL_METHODS:
            yield from _of_member(f"{path}.{name}", members.get(name))


def _is_public(base, module):
    hidden = "._" in base.__module__ and not hasattr(module, base.__name__)
    return not hidden and not base.__name__.startswith("_")


def _assigned_attributes(cls):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _of_member(path, member):
    if isinstance(member, classmethod | staticmethod):
        yield f"{path} needs no instance"
        yield from _of_function(path, member.__func__, skip=isinstance(member, classmethod))
    elif inspect.isfunction(member):
        yield from _of_function(path, member, skip=1)
    else:
        yield f"{path} attribute"


def _of_function(path, function, skip=0):
    yield f"{path} {'async def' if inspect.iscoroutinefunction(function) else 'def'}"
    yield from _of_parameters(path, function, skip)


def _of_parameters(path, function, skip):
    required = []
    for position, each in enumerate(list(inspect.signature(function).parameters.values())[skip:]):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
            continue
        if each.name.startswith("_") and each.default is not each.empty:
            continue
        ways = [f"position {position}"] * (each.kind is not each.KEYWORD_ONLY)
        ways += ["keyword"] * (each.kind is not each.POSITIONAL_ONLY)
        yield from (f"{path}({each.name}) by {way}" for way in ways)
        if each.default is each.empty:
            required.append(each.name)
        else:
            yield f"{path}({each.name}) defaults to {each.default!r}"
    # One fact names them all, so that a new one changes it.
    yield f"{path} requires ({', '.join(sorted(required))})"
