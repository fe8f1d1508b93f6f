"""The table of these routes."""

from functools import partial

from ..errors import flat
from ..route import Route, Served
from . import parsing
from .chat import chat
from .completions import completions
from .embeddings import embeddings
from .rerank import rerank
from .score import score
from .shapes import parser_error


def routes(served: Served) -> list[Route]:
    table = (
        ("/v1/chat/completions", chat, flat),
        ("/v1/completions", completions, flat),
        ("/v1/embeddings", embeddings, flat),
        ("/v1/score", score, flat),
        ("/parse_function_call", parsing.parse_function_call, parser_error),
        ("/separate_reasoning", parsing.separate_reasoning, parser_error),
    )
    return [
        *(Route(path, partial(each, served), error_shape=shape) for path, each, shape in table),
        Route("/v1/rerank", partial(rerank, served), ("POST", "PUT"), error_shape=flat),
    ]
