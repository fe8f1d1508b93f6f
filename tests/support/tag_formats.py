"""Builds structural tags, and compiles constraints for a made-up vocabulary without a server."""

import json

from sglang_ref_server.grammar import matcher
from sglang_ref_server.grammar.source import translate

ANY = {"type": "any_text"}


def form(kind, **fields):
    return {"type": kind, **fields}


def const(value):
    return form("const_string", value=value)


def regex(pattern):
    return form("regex", pattern=pattern)


def token(name):
    return form("token", token=name)


def schema(value, **fields):
    return form("json_schema", json_schema=value, **fields)


def sequence(*elements):
    return form("sequence", elements=list(elements))


def either(*elements):
    return form("or", elements=list(elements))


def tag(begin, content, end):
    return form("tag", begin=begin, content=content, end=end)


def members(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def as_text(spec):
    return json.dumps({"type": "structural_tag", "format": spec})


def start(vocabulary, kind, text):
    source, literals = translate(kind, text, vocabulary)
    return matcher.build(vocabulary.form(vocabulary.spelled_in(literals)), source)


def allowed(position):
    bits = int.from_bytes(position.allowed, "little")
    return {at for at in range(bits.bit_length()) if bits >> at & 1}
