"""What a shape's atoms say about a number."""

import math
import sys
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from .terms import Terms, Unenforceable, of_kind
from .work import spend

_Bound = tuple[float, bool]  # This is a number, and whether it is itself left out.
# llguidance keeps a bound in 64 bits. It also works out the next power of ten, if a range is open.
_WIDEST, _WIDEST_IF_OPEN = math.nextafter(2**63, 0), 10**17


def _exact(number: float) -> Fraction:
    """Take a float for the decimal that the schema wrote."""
    return Fraction(str(number))


class Span(NamedTuple):
    """The numbers between two bounds, and with a `step` only its multiples."""

    low: _Bound | None
    high: _Bound | None
    step: Fraction | None

    def holds(self, number: float) -> bool:
        return (
            (self.low is None or (number, False) >= self.low)
            and (self.high is None or (self.high[0], False) >= (number, self.high[1]))
            and (self.step is None or _exact(number) % self.step == 0)
        )

    def multiples(self) -> range | None:
        """Return the factors of `step` that are within the bounds, if they are finite."""
        if self.low is None or self.high is None or self.step is None:
            return None
        low, high = _exact(self.low[0]) / self.step, _exact(self.high[0]) / self.step
        first = math.floor(low) + 1 if self.low[1] else math.ceil(low)
        return range(first, math.ceil(high) if self.high[1] else math.floor(high) + 1)

    @property
    def is_empty(self) -> bool:
        if self.low is None or self.high is None:
            return False
        if (multiples := self.multiples()) is not None:
            return not multiples
        return (self.low[0], self.low[1] or self.high[1]) > (self.high[0], False)

    def within_64_bits(self) -> "Span":
        low, high = self.low, self.high
        if low is not None and low[0] < -_WIDEST:
            low = (-_WIDEST, False)
        if high is not None and high[0] > _WIDEST:
            high = (_WIDEST, False)
        if high is None and low is not None and low[0] > _WIDEST_IF_OPEN:
            high = (_WIDEST, False)
        if low is None and high is not None and high[0] < -_WIDEST_IF_OPEN:
            low = (-_WIDEST, False)
        return Span(low, high, self.step)

    def _with_inner_end_closed(self) -> "Span":
        """llguidance allows an open end that is whole, if the other end has the same whole part."""
        low, high = self.low, self.high
        if low is None or high is None or math.trunc(low[0]) != math.trunc(high[0]):
            return self
        # It may read a long decimal as the float beside it, so one float inside is too close.
        if low[1] and low[0] % 1 == 0:
            low = (low[0] + 4 * math.ulp(high[0]), False)
        elif high[1] and high[0] % 1 == 0:
            high = (high[0] - 4 * math.ulp(low[0]), False)
        return Span(low, high, self.step)

    def schema(self) -> dict[str, Any]:
        is_whole = self.step is not None and self.step.denominator == 1
        low, high, _ = self if is_whole else self._with_inner_end_closed()
        schema: dict[str, Any] = {"type": "integer" if is_whole else "number"}
        for name, bound in (("minimum", low), ("maximum", high)):
            if bound is not None:
                schema[f"exclusive{name.title()}" if bound[1] else name] = _inward(bound[0], name)
        if self.step not in (None, 1):
            schema["multipleOf"] = as_json(self.step or Fraction())
        return schema


def is_exact(number: float) -> bool:
    """Tell whether llguidance, which reads each number as a float, would write this one."""
    if isinstance(number, float) or abs(number) > sys.float_info.max:
        return isinstance(number, float)
    # Beyond 64 bits, it writes the shortest decimal that gives the same float.
    return number == (float(number) if abs(number) < 2**63 else _exact(float(number)))


def _inward(bound: float, name: str) -> float:
    """Round a bound so that llguidance lets nothing beyond it pass."""
    if abs(bound) <= 2**53:
        return bound
    return int(math.nextafter(float(bound), math.inf if name == "minimum" else -math.inf))


def as_json(number: Fraction) -> float:
    return int(number) if number.denominator == 1 else float(number)


def span(atoms: Terms) -> Span:
    low = max((atom.args for atom in of_kind(atoms, "minimum")), default=None)
    highs = (atom.args for atom in of_kind(atoms, "maximum"))
    high = min(highs, key=lambda bound: (bound[0], not bound[1]), default=None)
    steps = [_exact(atom.args[0]) for atom in of_kind(atoms, "multiple")]
    spend(len(steps) ** 2)
    numerator = math.lcm(*(each.numerator for each in steps))
    denominator = math.gcd(*(each.denominator for each in steps))
    return Span(low, high, Fraction(numerator, denominator) if steps else None)


def spans(atoms: Terms) -> list[Span]:
    """Cut the atoms' span at each number that they rule out."""
    whole = span(atoms)
    keys = {key for atom in of_kind(atoms, "not_values") for key in atom.args[0]}
    spend(5 * len(keys))
    numbers = (value for is_bool, value in keys if isinstance(value, int | float) and not is_bool)
    cuts = [(number, True) for number in sorted(filter(whole.holds, numbers))]
    pairs = zip([whole.low, *cuts], [*cuts, whole.high], strict=True)
    return [part for low, high in pairs if not (part := Span(low, high, whole.step)).is_empty]


def schemas(atoms: Terms) -> Iterator[dict[str, Any]]:
    """Write the atoms' spans for llguidance."""
    for part in spans(atoms):
        if (narrow := part.within_64_bits()).is_empty:
            bounds = of_kind(atoms, "minimum", "maximum", "multiple")
            culprit = max(bounds, key=lambda a: -a.args[0] if a.kind == "maximum" else a.args[0])
            raise Unenforceable(culprit.origin, "it leaves only numbers beyond 2^63")
        yield narrow.schema()


def listed(atoms: Terms, most: int) -> list[float] | None:
    """List the numbers that fit the atoms, unless there are more than `most`."""
    found: list[float] = []
    for part in spans(atoms):
        factors = part.multiples()
        if factors is None or part.step is None or factors[most - len(found) :]:
            return None
        found += (as_json(part.step * factor) for factor in factors)
    spend(len(found))
    return found
