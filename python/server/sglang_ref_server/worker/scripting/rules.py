"""The rules in force, and which of them takes a call."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from sglang_scheduler.script import Rule

from .. import limits
from ..deployment import Deployment
from .journal import CallInfo

Outputs = tuple[tuple[int, ...], ...]
_WITHOUT_IN_BAND_ERRORS = ("sglang-smg", "vllm")
_ONLY_UNHEALTHY = Rule(unhealthy=True)
_ON_TEXT = ("prompt", "prompt_prefix", "prompt_contains")


@dataclass(slots=True)
class ActiveRule:
    """A rule that is ready to follow, with its counts."""

    place: int
    rule: Rule
    outputs: Outputs
    met: int = 0
    won: int = 0


class Script:
    def __init__(self, deployment: Deployment) -> None:
        self.is_unhealthy = False
        self._deployment = deployment
        self._cues: list[ActiveRule] = []
        self._count = 0

    def add(self, rule: Rule) -> None:
        """Raises ValueError, with a text that begins with the field."""
        if self._count == limits.RULES:
            raise ValueError(f"a script may have at most {limits.RULES} rules")
        if rule != _ONLY_UNHEALTHY:
            self._cues.append(ActiveRule(self._count, rule, self._outputs(rule)))
        self.is_unhealthy |= rule.unhealthy and _takes_all(rule)
        self._count += 1

    def cue_for(self, arrival: CallInfo) -> ActiveRule | None:
        if not self._cues:
            return None
        winner, text = None, functools.cache(lambda: arrival.prompt(self._deployment.tokenizer))
        for cue in self._cues:
            if (arrival.rpc == "Generate" or not cue.outputs) and _meets(cue.rule, arrival, text):
                cue.met += 1
                if winner is None and cue.rule.nth in (None, cue.met) and cue.won != cue.rule.times:
                    cue.won += 1
                    winner = cue
        self.is_unhealthy |= winner is not None and winner.rule.unhealthy
        return winner

    def _outputs(self, rule: Rule) -> Outputs:
        deployment, tokenizer = self._deployment, self._deployment.tokenizer
        if rule.error is not None and deployment.config.protocol in _WITHOUT_IN_BAND_ERRORS:
            raise ValueError(f"error cannot be sent under --protocol {deployment.config.protocol}")
        for name in (*_ON_TEXT, "text"):
            if tokenizer is None and getattr(rule, name) is not None:
                raise ValueError(f"{name} needs a tokenizer, but the model has none")
        if tokenizer and rule.text is not None:
            texts = [rule.text] if isinstance(rule.text, str) else rule.text
            eos = deployment.metadata.eos_token_ids[:1]
            outputs = tuple((*tokenizer.encode(t, add_special_tokens=False), *eos) for t in texts)
        else:
            nested = [each for each in rule.tokens or () if not isinstance(each, int)]
            flat = [each for each in rule.tokens or () if isinstance(each, int)]
            outputs = tuple(map(tuple, [flat] if flat else nested))
        name, size = "tokens" if rule.text is None else "text", deployment.metadata.vocab_size
        if not all(each and max(each) < size for each in outputs):
            raise ValueError(f"{name} must give one or more tokens, each with an id below {size}")
        return outputs


def _takes_all(rule: Rule) -> bool:
    conditions = (getattr(rule, name) for name in ("request_id", *_ON_TEXT, "nth"))
    return all(each is None for each in conditions) and not rule.prompt_ids_prefix


def _meets(rule: Rule, arrival: CallInfo, text: Callable[[], str]) -> bool:
    prefix = rule.prompt_ids_prefix
    return (
        rule.request_id in (None, arrival.request_id)
        and tuple(arrival.prompt_ids[: len(prefix)]) == prefix
        and (rule.prompt is None or text() == rule.prompt)
        and (rule.prompt_prefix is None or text().startswith(rule.prompt_prefix))
        and (rule.prompt_contains is None or rule.prompt_contains in text())
    )
