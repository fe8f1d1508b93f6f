"""The routes that add, remove and list the corpora of n-gram speculation."""

from functools import partial
from typing import Any

from ..front_end import corpora
from ..worker.control.corpora import Corpora
from .route import Answer, Audience, Call, Json, Route, Served


def routes(served: Served) -> list[Route]:
    loaded, route = served.worker.corpora, partial(Route, audience=Audience.OPERATORS)
    return [
        route("/add_external_corpus", partial(_add, loaded)),
        route("/remove_external_corpus", partial(_remove, loaded)),
        route("/list_external_corpora", partial(_list, loaded), ("GET",)),
    ]


async def _add(loaded: Corpora, call: Call) -> Answer:
    body = call.body()
    reply = await corpora.add(
        loaded,
        body.get("corpus_id", str, ""),
        body.get("file_path", str, None),
        body.list_of("documents", str) if body.has("documents") else None,
        has_token_chunks=bool(body.values.get("token_chunks")),
    )
    return _answer(reply)


async def _remove(loaded: Corpora, call: Call) -> Answer:
    return _answer(corpora.remove(loaded, call.body().get("corpus_id", str, "")))


async def _list(loaded: Corpora, _: Call) -> Answer:
    return _answer(corpora.listing(loaded))


def _answer(reply: dict[str, Any]) -> Answer:
    return Json(reply, 200 if reply["success"] else 400)
