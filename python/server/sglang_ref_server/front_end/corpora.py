"""SGLang's replies about corpora, which have the same members in each of its protocols."""

from collections.abc import Sequence
from typing import Any

from ..worker.control.corpora import Corpora
from ..worker.errors import CallError, invalid


async def add(
    corpora: Corpora,
    corpus_id: str,
    file_path: str | None,
    documents: Sequence[str] | None,
    *,
    has_token_chunks: bool,
) -> dict[str, Any]:
    try:
        if has_token_chunks:  # SGLang overwrites them.
            raise invalid("token_chunks", "is not supported; send documents or a file_path")
        name, count = await corpora.add(corpus_id, file_path=file_path, documents=documents)
    except CallError as error:
        return _failure(error) | {"corpus_id": "", "loaded_token_count": 0}
    message = f"The corpus is loaded, and has {count} tokens."
    return {"success": True, "corpus_id": name, "message": message, "loaded_token_count": count}


def remove(corpora: Corpora, corpus_id: str) -> dict[str, Any]:
    try:
        corpora.remove(corpus_id)
    except CallError as error:
        return _failure(error)
    return {"success": True, "message": "The corpus is not loaded any more."}


def listing(corpora: Corpora) -> dict[str, Any]:
    try:
        return {"success": True, "corpus_token_counts": corpora.token_counts(), "message": ""}
    except CallError as error:
        return _failure(error) | {"corpus_token_counts": {}}


def _failure(error: CallError) -> dict[str, Any]:
    return {"success": False, "message": error.message}
