"""A body with one prompt or several, as the fields of each prompt."""

import uuid
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...worker import checks, limits
from ...worker.context import CallInfo, Operation, Prompt
from ...worker.errors import invalid
from ..call_info import call_info
from ..encoding import encode
from ..fields import Fields
from ..route import Call

# A field may have one value for all prompts, or a list with a value for each. Here is how deep
# lists nest in one prompt's value, by which the two are told apart.
Depths = Mapping[str, int]

_PROMPTS = ("input_ids", "text", "input_embeds")  # The first that is given counts.


class Batch(NamedTuple):
    prompts: list[Fields]  # Each has an `rid`.
    is_list: bool


def split(body: Fields, depths: Depths) -> Batch:
    """Check the lengths of the lists. The types of their items are left to the caller."""
    source = next((name for name in _PROMPTS if body.has(name)), None)
    if source is None:
        raise invalid("text, input_ids, input_embeds", "one of them must hold the prompt")
    if _depth(body.values[source]) <= depths[source]:
        if isinstance(body.values.get("rid"), list):
            raise invalid("rid", "is a list, but the prompt is not")
        rid = body.get("rid", str, "") or uuid.uuid4().hex
        return Batch([Fields({**body.values, "rid": rid})], is_list=False)
    count = len(body.values[source])
    checks.count(source, count, limits.SAMPLES, "prompts")
    columns = {
        name: _column(name, value, depth, count)
        for name, depth in depths.items()
        if (value := body.values.get(name)) is not None
    }
    columns["rid"] = _request_ids(body, count)
    rows = zip(*columns.values(), strict=True)
    return Batch([Fields(dict(zip(columns, row, strict=True))) for row in rows], is_list=True)


def refuse_unserved(body: Fields, names: Iterable[str]) -> None:
    """Gateways spell out their defaults, also as a list with one for each prompt."""
    values = ((name, body.values.get(name)) for name in names)
    body.refuse(*(name for name, value in values if not isinstance(value, list) or any(value)))


def prompt_info(operation: Operation, batch: Batch, place: int, call: Call) -> CallInfo:
    prompt, again = batch.prompts[place], partial(_prompt, place if batch.is_list else None)
    return call_info(operation, prompt.need("rid", str), call, _prompt(None, prompt), again)


def refused_info(operation: Operation, body: Fields, call: Call) -> CallInfo:
    """Describe a body that may not even split into prompts."""
    request_id = rid if isinstance(rid := body.values.get("rid"), str) else ""
    return call_info(operation, request_id, call, _prompt(None, body), partial(_prompt, None))


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list):
        depth, value = depth + 1, value[0] if value else None
    return depth


def _column(name: str, value: Any, depth: int, count: int) -> list[Any]:
    if name == "image_data" and value == []:
        return [None] * count
    if _depth(value) > depth:
        if len(value) != count:
            raise invalid(name, f"has {len(value)} entries for {count} prompts")
        return list(value)
    if name == "bootstrap_room" and type(value) is int:
        return [value + place for place in range(count)]
    check_copies(name, value, count)
    return [value] * count


def check_copies(name: str, value: Any, count: int) -> None:
    """Each prompt gets a copy, so a small body could otherwise fill the memory."""
    if count > 1:
        size = len(encode(value)) * count
        checks.count(name, size, limits.FIELD_BYTES, f"bytes in its {count} copies")


def _request_ids(body: Fields, count: int) -> list[str]:
    if isinstance(body.values.get("rid"), list):
        given = _column("rid", body.list_of("rid", str), 0, count)
    else:
        stem = body.get("rid", str, "")
        checks.count("rid", len(stem), limits.NAME_CHARS, "characters")
        given = [stem and f"{stem}_{place}" for place in range(count)]
    ids = [each or uuid.uuid4().hex for each in given]
    if len(set(ids)) < count:
        raise invalid("rid", "two prompts of the batch have the same id")
    return ids


def _prompt(place: int | None, body: Fields) -> Prompt:
    """Rules and the journal also see bodies that are refused, and get only what fits from those."""
    ids, text = (
        value[place] if place is not None and isinstance(value, list) and value[place:] else value
        for value in map(body.values.get, ("input_ids", "text"))
    )
    are_ids = isinstance(ids, list) and set(map(type, ids)) == {int}
    if not (are_ids and ids and min(ids) >= 0 and max(ids) < 2**31):
        ids = ()
    return Prompt(ids, text if isinstance(text, str) else "")
