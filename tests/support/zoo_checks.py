"""Checks that a served model gives transformers' answers, however the engine computes them."""

import random
from dataclasses import dataclass, field

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.answers import ask_together, request
from tests.support.oracle import TOLERANCE, largest_error
from tests.support.parity import TIE
from tests.support.servers import serve

TOKENS = 12


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: list[int]  # As the model sees them, with every image token.
    tensors: dict = field(default_factory=dict)  # What else transformers is given, such as pixels.
    fields: dict = field(default_factory=dict)  # What else the request has, such as mm_inputs.
    sent: list[int] | None = None  # The request's ids, if the server is to expand them.

    def request(self, tokens=TOKENS, **fields):
        return request(self.sent or self.ids, tokens, **self.fields | fields)


def text_prompts(*lengths):
    generator = random.Random(0)
    return [Prompt(generator.choices(range(256), k=length)) for length in lengths or (41, 2, 23)]


class Reference:
    """transformers' single pass, without a cache, over a prompt and its answer."""

    def __init__(self, folder, model=None):
        if model is None:
            wraps = getattr(AutoConfig.from_pretrained(folder), "vision_config", None) is not None
            auto = AutoModelForImageTextToText if wraps else AutoModelForCausalLM
            model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        self.model, self._known = model, {}

    @torch.inference_mode()
    def logprobs(self, prompt, output=()):
        """[tokens, vocabulary]. Row i predicts token i + 1."""
        key = (prompt, tuple(output))
        if key not in self._known:
            tensors = dict(prompt.tensors)
            for name, each in tensors.items():  # Token types go on as text.
                if getattr(each, "shape", None) == (1, len(prompt.ids)):
                    padding = int(name == "attention_mask")
                    tensors[name] = torch.nn.functional.pad(each, (0, len(output)), value=padding)
            tensors["input_ids"] = torch.tensor([[*prompt.ids, *output]])
            self._known[key] = self.model(**tensors, use_cache=False).logits[0].log_softmax(1)
        return self._known[key]

    def check(self, prompt, answer, way="", greedy=True):
        """Assert that an answer is transformers' own, and return its largest error."""
        tokens = [*prompt.ids, *answer.ids]
        rows = self.logprobs(prompt, answer.ids)[:-1]
        scores = rows[range(len(rows)), tokens[1:]]
        found = answer.prompt_logprobs + answer.logprobs
        assert len(answer.logprobs) == len(answer.ids)
        error = largest_error(found, scores[-len(found) :])
        assert error < TOLERANCE, f"{way}: a logprob is off by {error:.2g}"
        behind = (rows.amax(dim=1) - scores)[len(prompt.ids) - 1 :]
        assert not greedy or (behind <= TIE).all(), f"{way}: a token is not the greedy one"
        return error


def check_every_way(folder, prompts=None, reference=None, **flags):
    """Alone, in a batch, with n=3, chunked, from a warm cache and after preemption.

    Give at least two prompts that begin differently, the first with over 21 tokens.
    Returns the largest error in a logprob.
    """
    prompts, reference = prompts or text_prompts(), reference or Reference(folder)
    flags = {"threads": 1} | flags  # On so small a model, more would only wait for each other.
    errors = []

    def check(way, server, asked=prompts, n=1, **fields):
        answers = ask_together(server, [prompt.request(n=n, **fields) for prompt in asked])
        for prompt, answer in zip([p for p in asked for _ in range(n)], answers, strict=True):
            assert len(answer.ids) == TOKENS, f"{way}: it ended with {answer.finish_reason}"
            errors.append(reference.check(prompt, answer, way, "temperature" not in fields))
        return answers

    with serve(folder, page_size=4, disable_radix_cache=True, **flags) as server:
        alone = [check("alone", server, [prompt])[0] for prompt in prompts]
        assert len({id_ for each in alone for id_ in each.ids}) > TOKENS / 2, "it repeats itself"
        check("in a batch", server)
        check("with n=3", server, prompts[:1], n=3)
        # Greedy samples are alike, so only drawn ones show that each has state of its own.
        no_marks = dict.fromkeys(range(256, reference.logprobs(prompts[0]).shape[1]), -100)
        drawn = ask_together(server, [prompts[0].request(n=3, temperature=1, logit_bias=no_marks)])
        assert len({tuple(answer.ids) for answer in drawn}) == 3
        for answer in drawn:
            rows = reference.logprobs(prompts[0], answer.ids)[len(prompts[0].ids) - 1 : -1, :256]
            errors.append(
                largest_error(answer.logprobs, rows.log_softmax(1)[range(TOKENS), answer.ids])
            )
            assert errors[-1] < TOLERANCE, f"drawn with n=3: a logprob is off by {errors[-1]:.2g}"

    with serve(folder, page_size=4, chunked_prefill_size=7, **flags) as server:
        assert len(prompts[0].ids) > 21
        assert not check("chunked", server)[0].cached_tokens
        assert check("from a warm cache", server)[0].cached_tokens, "nothing was cached"

    # There is room for every prompt, but for only one output.
    room = sum(len(prompt.ids) + 1 for prompt in prompts) + TOKENS
    with serve(folder, page_size=2, max_total_tokens=room, **flags) as server:
        check("after preemption", server)
        assert server.worker.engine.load.preemptions, "nothing was preempted"
    return max(errors)
