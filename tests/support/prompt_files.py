"""Reads a prompt file that is in memory, and compares its rows."""

import io
import json

from sglang_scheduler.cli._prompts.file import FileOptions, open_prompts
from sglang_scheduler.cli._prompts.names import Choice

HI = {"role": "user", "content": "Hi"}


def read(name, data, field=None, ignored=(), prefers_text=False, **settings):
    file = io.BytesIO(data.encode() if isinstance(data, str) else data)
    file.name = name
    reading = FileOptions(Choice(field, frozenset(ignored)), **settings)
    with open_prompts(file, reading, prefers_text=prefers_text) as prompts:
        return list(prompts.rows())


def outcomes(rows):
    """JSON text tells 2 from 2.0, as the client and `batch`'s keys do."""
    return [
        str(row.error or json.dumps([row.request, row.columns], sort_keys=True)) for row in rows
    ]


def expect(request, columns=None):
    return json.dumps([request, columns or {}], sort_keys=True)


def one(fields, **settings):
    return outcomes(read("p.jsonl", json.dumps(fields), **settings))[0]
