"""A model's Jinja chat template, rendered in a sandbox with the settings that transformers uses."""

import datetime
import functools
import json
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser

from sglang_scheduler.text._sandbox import BUDGET, Sandbox


class _GenerationTag(jinja2.ext.Extension):
    """Accepts `{% generation %}`, which only marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        # As in transformers, a variable that is set inside does not last.
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML."""
    budget = BUDGET.get()
    budget.allow(indent if isinstance(indent, int) else 0)
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options)
    pieces, chars = [], 0
    for piece in encoder.iterencode(value):  # An indent or a separator is repeated without end.
        budget.allow(chars := chars + len(piece))
        pieces.append(piece)
    return "".join(pieces)


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    environment = Sandbox(
        {"tojson": _to_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationTag, jinja2.ext.loopcontrols],
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.bounded(source)
