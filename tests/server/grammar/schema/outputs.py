"""Runs a schema's matcher over bytes, with no server."""

import json
import random

import jsonschema

from sglang_ref_server.grammar import matcher
from sglang_ref_server.grammar.source import translate

END = 256
_BYTES = matcher.Vocabulary([*(bytes([code]) for code in range(256)), b"<end>"], [END], [END])
# Bytes that close something are likely, so that outputs end. Few letters make values collide.
_LIKELY = {**dict.fromkeys(b'"]},', 30), **dict.fromkeys(b"ab012[{tfn-", 12), END: 20}
_WEIGHTS = [_LIKELY.get(code, 0.4 if 32 < code < 127 else 0.02) for code in range(END + 1)]


def compiled(schema, kind="json_schema"):
    return matcher.build(_BYTES.form(frozenset()), translate(kind, json.dumps(schema))[0])


def _allows(position, token):
    return position.allowed[token >> 3] >> (token & 7) & 1


def accepts(start, value):
    position = start.copy()
    for token in [*json.dumps(value, ensure_ascii=False).encode(), END]:
        if not _allows(position, token):
            return False
        assert position.advance(token) is None
    return True


def samples(start, count, most_bytes=400):
    """Return the texts of those of `count` seeded samples that finish. None may die."""
    texts = []
    for seed in range(count):
        position, text, draw = start.copy(), bytearray(), random.Random(seed)
        while len(text) < most_bytes and not position.ended:
            mask = int.from_bytes(position.allowed, "little")
            tokens = [token for token in range(END + 1) if mask >> token & 1]
            assert tokens, f"nothing may follow {text}"
            [token] = draw.choices(tokens, [_WEIGHTS[token] for token in tokens])
            assert position.advance(token) is None, text
            text += bytes([token] if token != END else [])
        texts += [text.decode()] if position.ended else []
    return texts


def validator(schema):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)
