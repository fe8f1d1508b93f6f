"""The schemas that real engines refuse, though we could serve them."""

from collections.abc import Callable, Iterator
from typing import Any

from .formats import BUILT_IN, FORMATS
from .references import subschemas
from .terms import Origin, SchemaError

_Finder = Callable[[dict[str, Any]], Iterator[str]]

_XGRAMMAR_FORMATS = FORMATS.keys() - {"idn-email", "idn-hostname", "iri", "iri-reference", "regex"}
_LLGUIDANCE_FORMATS = BUILT_IN | {"date", "time", "date-time"}
_OF_ARRAYS = ("uniqueItems", "contains", "minContains", "maxContains")
_OF_LOGIC = ("not", "if", "then", "else", "dependentRequired", "dependentSchemas")
_BEYOND_LLGUIDANCE = (
    *(*_OF_ARRAYS, *_OF_LOGIC),
    *("propertyNames", "unevaluatedProperties", "unevaluatedItems"),
)


def check_as_sglang(schema: Any) -> None:
    """SGLang refuses what xgrammar would pass over, from 0.5.23 on."""
    _refuse(_first(schema, _sglang_refuses))


def check_as_vllm_native(schema: Any) -> None:
    """vLLM's own service has only xgrammar."""
    _refuse(_first(schema, _vllm_keeps_from_xgrammar))


def check_as_vllm(schema: Any) -> None:
    """vLLM's Python side gives llguidance what it keeps from xgrammar."""
    if _first(schema, _vllm_keeps_from_xgrammar):
        _refuse(_first(schema, _llguidance_refuses))


def _refuse(origin: Origin | None) -> None:
    if origin is not None:
        raise SchemaError(f"{origin} is not supported by the engine that this server stands in for")


def _first(schema: Any, finder: _Finder) -> Origin | None:
    found = (Origin(key, place) for part, place, _ in subschemas(schema) for key in finder(part))
    return next(found, None)


def _is_of(schema: dict[str, Any], *types: str) -> bool:
    given = schema.get("type")
    return any(each in types for each in (given if isinstance(given, list) else [given]))


def _has_length(schema: Any) -> bool:
    return isinstance(schema, dict) and ("minLength" in schema or "maxLength" in schema)


def _sglang_refuses(schema: dict[str, Any]) -> Iterator[str]:
    yield from (key for key in (*_OF_ARRAYS, *_OF_LOGIC, "multipleOf") if key in schema)
    if "type" not in schema or _is_of(schema, "string"):
        yield from _beyond_strings(schema)
        if "format" in schema and "pattern" in schema:
            yield "format beside pattern"


def _beyond_strings(schema: dict[str, Any]) -> Iterator[str]:
    if "format" in schema and str(schema["format"]) not in _XGRAMMAR_FORMATS:
        yield "format"
    if _has_length(schema):
        yield from (f"{key} beside a length" for key in ("format", "pattern") if key in schema)


def _vllm_keeps_from_xgrammar(schema: dict[str, Any]) -> Iterator[str]:
    if _is_of(schema, "integer", "number") and "multipleOf" in schema:
        yield "multipleOf"
    if _is_of(schema, "array"):
        yield from (key for key in _OF_ARRAYS if key in schema)
    if _is_of(schema, "string"):
        yield from _beyond_strings(schema)
    if isinstance(parts := schema.get("allOf"), list) and len(parts) > 1:
        yield "allOf"
    if not _is_of(schema, "object"):
        return
    if (names := schema.get("propertyNames")) is not None and (
        schema.keys() & {"properties", "patternProperties"}
        or schema.get("unevaluatedProperties", True) is not True
        or (_has_length(names) and names.keys() & {"pattern", "format"})
    ):
        yield "propertyNames"
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and ("properties" in schema or len(patterns) > 1):
        yield "patternProperties"


def _llguidance_refuses(schema: dict[str, Any]) -> Iterator[str]:
    yield from (key for key in _BEYOND_LLGUIDANCE if key in schema)
    if _is_of(schema, "string") and str(schema.get("format", "date")) not in _LLGUIDANCE_FORMATS:
        yield "format"
