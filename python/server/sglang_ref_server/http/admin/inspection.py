"""The routes with which a trainer checks that its weights arrived."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ...backend import RawTensor
from ...cancellation import stop_if_cancelled
from ...front_end.weights import as_infeasible, check_selector
from ...worker import checks, executors, limits
from ...worker.errors import invalid, quote
from ..encoding import encode
from ..fields import Fields
from ..route import Answer, Call, Json, Route, Served
from .conventions import GET_OR_POST, admin_route, failed, optional_body, selector, succeeded

_ACTIONS = ("checksum", "raw_checksum", "snapshot", "reset_tensors", "compare")
_ONLY_RANK = {
    "role": "target",
    **dict.fromkeys(("tp_rank", "dp_rank", "pp_rank", "rank"), 0),
    **dict.fromkeys(("tp_size", "dp_size", "pp_size", "size"), 1),
}
_CHECKSUM_DIGITS = 16  # SGLang's own hash has 64 bits.
_SHOWN_NAMES = 10


def routes(served: Served) -> list[Route]:
    return [
        admin_route("/get_weights_by_name", partial(_read, served), methods=GET_OR_POST),
        admin_route("/weights_checker", _Checker(served).check, failed, GET_OR_POST),
    ]


async def _read(served: Served, call: Call) -> Answer:
    body, worker = call.body(), served.worker
    name, rows = body.need("name", str), body.get("truncate_size", int, 100)
    values = await worker.weights.read_rows(name, rows, "truncate_size")
    return Json(await executors.run(worker.deployment.executors.weights, partial(_as_json, values)))


def _as_json(values: RawTensor) -> bytes:
    """Write a row at a time, since the encoder keeps other threads waiting."""
    if not values.data:
        return b"[]"
    floats = memoryview(values.data).cast("f", list(values.shape))
    if floats.ndim < 2:
        return encode(floats.tolist())
    rows = []
    for place in range(len(floats)):
        stop_if_cancelled()
        rows.append(encode(floats[place : place + 1].tolist()[0]))
    return b"[%b]" % b",".join(rows)


class _Checker:
    """Keeps a snapshot as a digest of each tensor. It belongs to the event loop."""

    def __init__(self, served: Served) -> None:
        self._weights = served.worker.weights
        self._pool = served.worker.deployment.executors.weights
        self._snapshot: dict[str, str] | None = None

    async def check(self, call: Call) -> Answer:
        body = optional_body(call)
        check_selector(selector(body))
        action = checks.one_of("action", body.get("action", str, "checksum"), _ACTIONS)
        if action == "raw_checksum":
            return _report(await self._raw_digests(body))
        if action == "snapshot":
            self._snapshot = await self._weights.digests(self._weights.names)
            return succeeded("took a snapshot")
        skipped = _entries(body, "skip_tensor_list")
        names = await executors.run(self._pool, partial(_without, self._weights.names, skipped))
        if action == "reset_tensors":
            with as_infeasible():
                await self._weights.set_to_zero(names)
            return succeeded("the weights are zero")
        digests = await self._weights.digests(names)
        if action == "checksum":
            return _report({name: each[:_CHECKSUM_DIGITS] for name, each in digests.items()})
        self._compare(names, digests)
        return succeeded("the weights equal the snapshot")

    async def _raw_digests(self, body: Fields) -> dict[str, str]:
        wanted = _entries(body, "names") if body.has("names") else None
        digests = await self._weights.digests(
            self._weights.names if wanted is None else wanted, as_stored=True
        )
        for name in wanted or ():
            if name not in digests:
                raise invalid("names", f"the model stores no weight {quote(name)}")
        return digests

    def _compare(self, names: Sequence[str], digests: Mapping[str, str]) -> None:
        if (snapshot := self._snapshot) is None:
            raise invalid("action", "compare needs a snapshot, and each serves until it matches")
        if changed := [name for name in names if digests.get(name) != snapshot.get(name)]:
            shown = ", ".join(changed[:_SHOWN_NAMES])
            raise invalid("compare", f"{len(changed)} weights differ from the snapshot: {shown}")
        self._snapshot = None


def _entries(body: Fields, name: str) -> list[str]:
    checks.count(name, len(body.get(name, list, ())), limits.TENSORS)
    return body.list_of(name, str)


def _without(names: Sequence[str], parts: Sequence[str]) -> list[str]:
    return [name for name in names if not any(part in name for part in parts)]


def _report(checksums: Mapping[str, str]) -> Answer:
    overall = _sha256("".join(name + checksums[name] for name in sorted(checksums)))
    rank: dict[str, Any] = {"checksums": checksums, "per_gpu_checksum": overall}
    ranks = [{**rank, "parallelism_info": [_ONLY_RANK]}]
    return succeeded("computed the checksums", ranks=ranks, per_engine_checksum=_sha256(overall))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
