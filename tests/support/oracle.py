"""transformers as the oracle. One forward pass over prompt plus output checks a whole answer."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TOLERANCE = 1e-3  # On a logprob, in float32.


class Oracle:
    def __init__(self, model_path, device="cpu", dtype=torch.float32, weight_type=None):
        """`weight_type` rounds the weights but leaves the arithmetic in `dtype`."""
        # SDPA would leave out a cap on the attention scores.
        capped = getattr(AutoConfig.from_pretrained(model_path), "attn_logit_softcapping", None)
        options = {"attn_implementation": "eager"} if capped else {}
        self.model = AutoModelForCausalLM.from_pretrained(model_path, dtype=dtype, **options).to(
            device
        )
        self.model.requires_grad_(False)
        if weight_type is not None:
            for weight in self.model.parameters():
                weight.copy_(weight.to(weight_type))
        self._forward = functools.lru_cache(maxsize=16)(self._forward)

    def logits(self, token_ids):
        """[tokens, vocabulary] on the CPU. Row i predicts token i + 1."""
        return self._forward(tuple(token_ids)).double()

    def logprobs(self, token_ids):
        return self.logits(token_ids).log_softmax(dim=1)

    def scores(self, token_ids):
        """The logprob of each token but the first."""
        return self.logprobs(token_ids)[range(len(token_ids) - 1), token_ids[1:]]

    def check(self, answer, tie=0.0):
        """Assert that a greedy answer is transformers' own, and return its largest error.

        A token that is at most `tie` behind the best also counts as greedy.
        """
        tokens = [*answer.prompt, *answer.ids]
        logprobs = self.logprobs(tokens)[:-1]
        scores = logprobs[range(len(logprobs)), tokens[1:]]
        first = len(answer.prompt) - 1
        behind = logprobs[first:].amax(dim=1) - scores[first:]
        assert behind.max() <= tie, f"output token {behind.argmax()} is not the greedy one"

        rows = slice(first - len(answer.prompt_logprobs), None)
        errors = [largest_error(answer.prompt_logprobs + answer.logprobs, scores[rows])]
        if answer.top:
            ids = torch.tensor([list(row) for row in answer.top])
            values = [list(row.values()) for row in answer.top]
            errors.append(largest_error(values, logprobs[rows].gather(1, ids)))
            errors.append(largest_error(values, logprobs[rows].topk(ids.shape[1]).values))
        assert all(error < TOLERANCE for error in errors), errors
        return max(errors)

    def _forward(self, token_ids):
        ids = torch.tensor([token_ids], device=self.model.device)
        return self.model(ids, use_cache=False).logits[0].cpu()


def largest_error(found, expected):
    """Equal infinities do not differ, and a NaN differs without bound."""
    found, expected = (torch.as_tensor(each, dtype=torch.float64) for each in (found, expected))
    assert found.shape == expected.shape
    errors = torch.where(found == expected, 0, found - expected).abs()
    return errors.nan_to_num(nan=torch.inf).max().item()
