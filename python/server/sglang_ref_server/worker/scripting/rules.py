"""The rules in force, and which of them takes a call."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.script import Rule

from .. import limits
from ..context import CallInfo
from ..deployment import Deployment
from .journal import prompt_text

Outputs = tuple[tuple[int, ...], ...]
_ONLY_UNHEALTHY = Rule(unhealthy=True)
_ON_TEXT = ("prompt", "prompt_prefix", "prompt_contains")


@dataclass(slots=True)
class ActiveRule:
    """A rule with its outputs as token ids, and the counts of the calls that it met and won."""

    place: int
    rule: Rule
    outputs: Outputs
    met: int = 0
    won: int = 0


class Script:
    """Rules in order of precedence. Any thread may build one; then it belongs to the event loop."""

    def __init__(self, deployment: Deployment, has_in_band_errors: bool) -> None:
        self.is_unhealthy = False
        self.rule_count = 0
        self._deployment, self._has_in_band_errors = deployment, has_in_band_errors
        self._rules: list[ActiveRule] = []

    def add(self, rule: Rule) -> None:
        """Raises ValueError, with a text that begins with the field."""
        if self.rule_count == limits.RULES:
            raise ValueError(f"a script may have at most {limits.RULES} rules")
        if rule != _ONLY_UNHEALTHY:
            self._rules.append(ActiveRule(self.rule_count, rule, self._outputs(rule)))
        self.is_unhealthy |= rule.unhealthy and _takes_all(rule)
        self.rule_count += 1

    def rule_for(self, info: CallInfo) -> ActiveRule | None:
        """Every rule that the call meets counts it. The first that is due wins."""
        if not self._rules:
            return None
        winner = None
        text = functools.cache(lambda: prompt_text(info.prompt, self._deployment.tokenizer))
        for active in self._rules:
            rule = active.rule
            if (info.operation == "Generate" or not active.outputs) and _meets(rule, info, text):
                active.met += 1
                if winner is None and rule.nth in (None, active.met) and active.won != rule.times:
                    active.won += 1
                    winner = active
        self.is_unhealthy |= winner is not None and winner.rule.unhealthy
        return winner

    def _outputs(self, rule: Rule) -> Outputs:
        deployment, encode = self._deployment, self._deployment.encode_text
        if rule.error is not None and not self._has_in_band_errors:
            raise ValueError(f"error cannot be sent under --protocol {deployment.config.protocol}")
        for name in (*_ON_TEXT, "text"):
            if encode is None and getattr(rule, name) is not None:
                raise ValueError(f"{name} needs a tokenizer, but the model has none")
        for name in _ON_TEXT:
            if deployment.tokenizer and getattr(rule, name) is not None:
                try:
                    deployment.tokenizer.decoder()
                except TokenizerError as error:
                    raise ValueError(f"{name} needs the prompt as text, but {error}") from None
        if encode and rule.text is not None:
            texts = [rule.text] if isinstance(rule.text, str) else rule.text
            eos = deployment.metadata.eos_token_ids[:1]
            outputs = tuple((*encode(t, add_special_tokens=False), *eos) for t in texts)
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


def _meets(rule: Rule, info: CallInfo, text: Callable[[], str]) -> bool:
    prefix = rule.prompt_ids_prefix
    return (
        rule.request_id in (None, info.request_id)
        and tuple(info.prompt.ids[: len(prefix)]) == prefix
        and (rule.prompt is None or text() == rule.prompt)
        and (rule.prompt_prefix is None or text().startswith(rule.prompt_prefix))
        and (rule.prompt_contains is None or rule.prompt_contains in text())
    )
