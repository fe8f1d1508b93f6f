"""/v1/rerank, with a cross-encoder or with a model that answers yes or no."""

import re
import time
from functools import partial
from typing import Any

from sglang_scheduler.errors import TokenizerError

from ...cancellation import stop_if_cancelled
from ...front_end.scoring import softmax
from ...worker import checks, executors, limits
from ...worker.context import Prompt
from ...worker.deployment import Deployment
from ...worker.errors import invalid
from ...worker.generation.prompts import need_tokenizer
from ..encoding import encode
from ..fields import Fields
from ..generate import batch
from ..generate.meta_info import pooled_meta_info
from ..route import Answer, Call, Json, Served
from .embeddings import inputs_of, pool_each
from .refusals import journaled
from .requests import note_unknown
from .score import label_scores

_KNOWN = ("query", "documents", "instruct", "top_n", "return_documents", "model")
_FIELDS = "query, documents"
# SGLang knows a generating reranker, such as Qwen3's, by these words in its chat template.
_SIGNS = ("answer can only be", '"yes"', '"no"')
_QUERY_ROLE = re.compile(r"""["']role["'], *["'](?:eq|equalto|==)["'], *["']query["']""")


async def rerank(served: Served, call: Call) -> Answer:
    received_at, body, worker = time.monotonic(), call.body(), served.worker
    generates = worker.deployment.capabilities.generates
    async with journaled(served, call, "Generate" if generates else "Embed"):
        note_unknown(served, body, _KNOWN, "/v1/rerank")
        query, documents = _texts(body)
        kept = checks.integer("top_n", body.get("top_n", int, len(documents)), 1, 2**31)
        shows_documents = body.get("return_documents", bool, True)
        if generates:
            pool = worker.deployment.executors.for_text(
                len(query) * len(documents) + len(call.data)
            )
            ask = partial(_questions, worker.deployment, query, documents, body)
            prompts, labels = await executors.run(pool, ask)
        else:
            if body.has("instruct"):
                served.ignored.note("instruct, for which a cross-encoder has no place")
            pairs = [[query, each] for each in documents]
            params = inputs_of(served, {"text": pairs}, _FIELDS, are_pairs=True)
    found: list[tuple[float, Any]]
    if generates:
        items = label_scores(served, call, prompts, [labels] * len(prompts))
        found = [(softmax(each.logprobs)[0], None) async for each in items]
    else:
        pooled = await pool_each(served, call, params, [Prompt(text=each) for each in documents])
        found = [(e.vector[0], pooled_meta_info(e.update, worker, received_at)) for e in pooled]
    results = [
        {"score": score, "document": documents[index], "index": index, "meta_info": meta}
        for index, (score, meta) in enumerate(found)
    ]
    if not shows_documents:
        results = [{k: v for k, v in each.items() if k != "document"} for each in results]
    return Json(encode(sorted(results, key=lambda each: each["score"], reverse=True)[:kept]))


def _texts(body: Fields) -> tuple[str, list[str]]:
    query, documents = body.need("query", str), body.list_of("documents", str)
    checks.count("documents", len(documents), limits.SAMPLES)
    batch.check_copies("query", query, len(documents))
    for field, texts in (("query", [query]), ("documents", documents or [""])):
        if any(not text or text.isspace() for text in texts):
            raise invalid(field, "must not be empty, or only whitespace")
    return query, documents


def _questions(
    deployment: Deployment, query: str, documents: list[str], body: Fields
) -> tuple[list[Prompt], list[int]]:
    """Return a prompt for each document, and the tokens for yes and no."""
    tokenizer, instruction = need_tokenizer(_FIELDS, deployment), body.get("instruct", str, "")
    batch.check_copies("instruct", instruction, len(documents))
    try:
        template = tokenizer._template_source(None, has_tools=False)
        labels = [
            i for word in ("yes", "no") for i in tokenizer.encode(word, add_special_tokens=False)
        ]
        if len(labels) != 2 or not all(sign in template.lower() for sign in _SIGNS):
            raise ValueError("the model is no cross-encoder, and is not made to answer yes or no")
        by_role = _QUERY_ROLE.search(template) is not None
        roles = ("query", "document") if by_role else ("user", "user")
        head = [{"role": "system", "content": instruction}] if instruction and by_role else []
        variables = {"add_generation_prompt": False} | (
            {"instruct": instruction} if instruction else {}
        )
        prompts = []
        for document in documents:
            stop_if_cancelled()
            turns = [
                {"role": r, "content": c} for r, c in zip(roles, (query, document), strict=True)
            ]
            prompts.append(Prompt(text=tokenizer.render_chat(head + turns, variables=variables)))
    except (ValueError, TokenizerError) as error:
        raise invalid(_FIELDS, str(error)) from None
    return prompts, labels
