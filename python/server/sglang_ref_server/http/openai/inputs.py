"""OpenAI's four forms of a prompt: a text, token ids, or a list of either."""

from typing import Any

from ...worker import checks, limits
from ...worker.context import Prompt
from ...worker.errors import invalid
from ..fields import Fields, typed_list

_ID_END = 2**31  # The journal can hold any id below this. The worker checks the vocabulary.


def is_batch(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], str | list)


def prompts_of(body: Fields, name: str) -> tuple[list[Prompt], dict[str, Any]]:
    """Return the prompts, and the field in which SGLang's own routes would get them."""
    given = body.values.get(name)
    if not isinstance(given, list):
        prompts, native = [Prompt(text=body.need(name, str))], {"text": given}
    elif not is_batch(given):
        prompts = [Prompt(token_ids(name, given))]
        native = {"input_ids": prompts[0].ids}
    else:
        checks.count(name, len(given), limits.SAMPLES, "prompts")
        if isinstance(given[0], str):
            prompts, native = [Prompt(text=t) for t in body.list_of(name, str)], {"text": given}
        else:
            prompts = [Prompt(token_ids(f"{name}[{at}]", ids)) for at, ids in enumerate(given)]
            native = {"input_ids": [each.ids for each in prompts]}
    if not all(each.ids or each.text for each in prompts):
        raise invalid(name, "must not be empty")
    return prompts, native


def prompt_at(name: str, place: int, body: Fields) -> Prompt:
    """The journal finds a call's prompt so, in a body that `prompts_of` has passed."""
    given = body.values[name]
    one = given[place] if is_batch(given) else given
    return Prompt(text=one) if isinstance(one, str) else Prompt(token_ids(name, one))


def token_ids(field: str, given: Any) -> list[int]:
    ids = typed_list(field, given, int)
    if ids and not 0 <= min(ids) <= max(ids) < _ID_END:
        raise invalid(field, "has an id outside the vocabulary")
    return ids
