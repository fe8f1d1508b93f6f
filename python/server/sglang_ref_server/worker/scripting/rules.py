"""The rules in force, and which of them takes a call."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sglang_scheduler.errors import TokenizerError
from sglang_scheduler.script import Rule

from .. import limits
from ..context import CallInfo
from ..deployment import Deployment
from .journal import prompt_text
from .output import Output
from .patterns import Pattern, Searcher

_ON_TEXT = ("prompt", "prompt_prefix", "prompt_contains", "prompt_regex")
_IN_MARKUP = ("reasoning", "tool_calls")


@dataclass(slots=True)
class ActiveRule:
    """A rule as this model follows it, with the counts of the calls that it met and won."""

    place: int
    rule: Rule
    pattern: Pattern | None
    output: Output
    met: int = 0
    won: int = 0

    @property
    def is_due(self) -> bool:
        """Whether it would take the call that it met last."""
        rule = self.rule
        return (
            rule.nth in (None, self.met)
            and self.won != rule.times
            and (rule.probability is None or self._draw() < rule.probability)
        )

    def _draw(self) -> float:
        """proto/admin.proto states this formula, so that any language can repeat it."""
        digest = hashlib.sha256(f"{self.rule.seed}:{self.place}:{self.met}".encode()).digest()
        return (int.from_bytes(digest[:8], "big") >> 11) / 2**53


class Script:
    """Rules in order of precedence. Any thread may build one; then it belongs to the event loop."""

    def __init__(self, deployment: Deployment, has_in_band_errors: bool) -> None:
        self.is_unhealthy = False
        self.load: Mapping[str, float] | None = None  # Any thread may read this.
        self.rule_count = self._instructions = 0
        self._deployment, self._has_in_band_errors = deployment, has_in_band_errors
        self._rules: list[ActiveRule] = []

    def add(self, rule: Rule) -> None:
        """Raises ValueError, with a text that begins with the field."""
        if self.rule_count == limits.RULES:
            raise ValueError(f"a script may have at most {limits.RULES} rules")
        if not _only_reports(rule):
            self._check(rule)
            pattern, output = self._pattern(rule), Output(rule, self._deployment)
            self._rules.append(ActiveRule(self.rule_count, rule, pattern, output))
        if _takes_all(rule):
            self.is_unhealthy |= rule.unhealthy
            self.load = self.load or rule.load
        self.rule_count += 1

    async def rule_for(self, info: CallInfo, searcher: Searcher) -> ActiveRule | None:
        """Every rule that the call meets counts it. The first that is due wins."""
        if not self._rules:
            return None
        text = functools.cache(lambda: prompt_text(info.prompt, self._deployment.tokenizer))
        met = [each for each in self._rules if _meets(each, info, text)]
        if patterns := [each.pattern for each in met if each.pattern]:
            found = await searcher.found(patterns, text())
            met = [each for each in met if not each.pattern or each.pattern.source in found]
        for active in met:
            active.met += 1
        if winner := next((each for each in met if each.is_due), None):
            winner.won += 1
            self.is_unhealthy |= winner.rule.unhealthy
            self.load = winner.rule.load or self.load
        return winner

    def _check(self, rule: Rule) -> None:
        deployment = self._deployment
        if rule.error is not None and not self._has_in_band_errors:
            raise ValueError(f"error cannot be sent under --protocol {deployment.config.protocol}")
        for name in (*_ON_TEXT, *_IN_MARKUP, "text"):
            if deployment.encode_text is None and getattr(rule, name) is not None:
                raise ValueError(f"{name} needs a tokenizer, but the model has none")
        for name in (*_ON_TEXT, *_IN_MARKUP):
            if deployment.tokenizer and getattr(rule, name) is not None:
                try:
                    deployment.tokenizer.decoder()
                except TokenizerError as error:
                    raise ValueError(f"{name} needs the prompt as text, but {error}") from None

    def _pattern(self, rule: Rule) -> Pattern | None:
        if rule.prompt_regex is None:
            return None
        pattern = Pattern(rule.prompt_regex)
        self._instructions += pattern.instructions
        if self._instructions > (most := limits.PATTERN_INSTRUCTIONS):
            raise ValueError(f"prompt_regex takes the script's patterns past {most} instructions")
        return pattern


def _only_reports(rule: Rule) -> bool:
    reports = rule.unhealthy or rule.load is not None
    return reports and rule == Rule(unhealthy=rule.unhealthy, load=rule.load)


def _takes_all(rule: Rule) -> bool:
    conditions = (getattr(rule, name) for name in ("request_id", *_ON_TEXT, "nth", "probability"))
    return all(each is None for each in conditions) and not rule.prompt_ids_prefix


def _meets(active: ActiveRule, info: CallInfo, text: Callable[[], str]) -> bool:
    """The pattern is left to the caller."""
    rule, prefix = active.rule, active.rule.prompt_ids_prefix
    return (
        active.output.suits(info.operation)
        and rule.request_id in (None, info.request_id)
        and tuple(info.prompt.ids[: len(prefix)]) == prefix
        and (rule.prompt is None or text() == rule.prompt)
        and (rule.prompt_prefix is None or text().startswith(rule.prompt_prefix))
        and (rule.prompt_contains is None or rule.prompt_contains in text())
    )
