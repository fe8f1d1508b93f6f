"""The table of every route."""

from . import admin, control, corpora, disk_cache, information, loads, sessions, text
from .generate import routes as generate
from .openai import routes as openai
from .route import Route, Served


def routes(served: Served) -> list[Route]:
    return [
        *information.routes(served),
        *disk_cache.routes(served),
        *generate.routes(served),
        *openai.routes(served),
        *admin.routes(served),
        *loads.routes(served),
        *control.routes(served),
        *text.routes(served),
        *sessions.routes(served),
        *corpora.routes(served),
    ]
