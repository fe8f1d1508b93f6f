"""SGLang's account of where a prompt's cached tokens were found."""

from typing import Any

from ..engine.events import Update


def cached_tokens_details(update: Update) -> dict[str, Any] | None:
    """No tier lies between the KV pool and the disk, so `host` is always 0."""
    if not update.cached_tokens:
        return None
    stored = update.stored_tokens
    details = {"device": update.cached_tokens - (stored or 0), "host": 0}
    if stored is None:
        return details
    return {**details, "storage": stored, "storage_backend": "HiCacheFile"}
