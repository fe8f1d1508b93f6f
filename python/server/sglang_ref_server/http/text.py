"""The routes that tokenize and detokenize."""

from functools import partial

from ..checkpoint.files import read_json
from ..front_end.text import detokenize, tokenize
from ..worker import checks, limits
from ..worker.deployment import Deployment
from ..worker.errors import invalid
from .errors import Malformed, flat
from .fields import typed_list
from .openai.prompts import tokenize_messages
from .route import Answer, Call, Json, Route, Served


def routes(served: Served) -> list[Route]:
    deployment = served.worker.deployment
    handlers = {
        "/tokenize": partial(_tokenize, deployment, _tokenizer_length(deployment)),
        "/detokenize": partial(_detokenize, deployment),
    }
    return [
        Route(prefix + path, handler, error_shape=flat)
        for path, handler in handlers.items()
        for prefix in ("", "/v1")
    ]


def _tokenizer_length(deployment: Deployment) -> int:
    """SGLang reports the tokenizer's own limit, unless that only stands for "none"."""
    folder = deployment.tokenizer_folder
    settings = read_json(folder / "tokenizer_config.json", required=False) if folder else {}
    length = settings.get("model_max_length")
    return length if type(length) is int and length < 2**64 else deployment.context_length


async def _tokenize(deployment: Deployment, max_model_len: int, call: Call) -> Answer:
    body = call.body()
    if body.has("prompt") == body.has("messages"):
        raise invalid("prompt", "give either this or messages", Malformed)
    if body.has("messages"):
        ids = await tokenize_messages(deployment, call, body)
        return Json({"tokens": ids, "count": len(ids), "max_model_len": max_model_len})
    is_batch = isinstance(body.values.get("prompt"), list)
    texts = body.list_of("prompt", str) if is_batch else [body.need("prompt", str)]
    adds = body.get("add_special_tokens", bool, True)
    rows = await tokenize(deployment, "prompt", texts, add_special_tokens=adds)
    tokens, count = (rows, list(map(len, rows))) if is_batch else (rows[0], len(rows[0]))
    return Json({"tokens": tokens, "count": count, "max_model_len": max_model_len})


async def _detokenize(deployment: Deployment, call: Call) -> Answer:
    body = call.body()
    tokens = body.need("tokens", list)
    if is_batch := bool(tokens) and isinstance(tokens[0], list):
        checks.count("tokens", len(tokens), limits.TOKENIZED_TEXTS)
        rows = [typed_list(f"tokens[{at}]", row, int, strict=True) for at, row in enumerate(tokens)]
    else:
        rows = [body.list_of("tokens", int)]
    texts = await detokenize(
        deployment,
        "tokens",
        rows,
        id_limit=deployment.metadata.vocab_size,
        skip_special_tokens=body.get("skip_special_tokens", bool, True),
    )
    return Json({"text": texts if is_batch else texts[0]})
