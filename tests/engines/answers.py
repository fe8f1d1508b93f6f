"""A client's results, in the form that the oracle checks."""

from types import SimpleNamespace

PROMPT = "The capital of France is"
PROMPT_IDS = [504, 3575, 282, 4649, 314]


def answer(sample, prompt_logprobs=()):
    """`sample` continues PROMPT, and has logprobs. The first of `prompt_logprobs` has no value."""
    scored = list(prompt_logprobs)[1:]
    return SimpleNamespace(
        prompt=PROMPT_IDS,
        ids=sample.token_ids,
        logprobs=[entry.logprob for entry in sample.logprobs],
        prompt_logprobs=[entry.logprob for entry in scored],
        top=[entry.top for entry in (*scored, *sample.logprobs) if entry.top],
    )


def greedy(oracle, count):
    ids = list(PROMPT_IDS)
    for _ in range(count):
        ids.append(oracle.logits(ids)[-1].argmax().item())
    return ids[len(PROMPT_IDS) :]
