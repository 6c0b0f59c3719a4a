"""The JSON numbers between two bounds, as regexes."""

import math
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction

DIGITS = 19  # before the point
PLACES, MOST_PLACES = 6, 20  # after it; there are more than the first only if a bound has more


def within(bounds: Mapping[str, float], is_integer: bool) -> list[str]:
    """Alternatives, with no exponent. `bounds` has JSON Schema's four keywords, or some of them."""
    own = (-int(Decimal(repr(x)).as_tuple().exponent) for x in bounds.values())
    places = 0 if is_integer else min(max(PLACES, *own), MOST_PLACES)
    high = 10 ** (DIGITS + places) - 1  # in units of the last place
    low = -high
    for key, bound in bounds.items():
        is_lower, is_exclusive = key.endswith("inimum"), key.startswith("exclusive")
        if is_exclusive and not is_integer:  # a reader rounds what is any nearer to the bound itself
            bound = math.nextafter(bound, math.inf if is_lower else -math.inf)
        scaled = Fraction(repr(bound)) * 10**places
        if is_lower:
            low = max(low, math.floor(scaled) + 1 if is_exclusive else math.ceil(scaled))
        else:
            high = min(high, math.ceil(scaled) - 1 if is_exclusive else math.floor(scaled))
    negative = [f"-{x}" for x in _unsigned(max(-high, 1), -low, places)]
    return negative + _unsigned(max(low, 0), high, places)


def _unsigned(low: int, high: int, places: int) -> list[str]:
    """One for each count of digits before the point."""
    options = []
    for whole in range(1, DIGITS + 1):
        size = whole + places
        first, last = max(low, 10 ** (size - 1) if whole > 1 else 0), min(high, 10**size - 1)
        if first <= last:
            options.append(_between(f"{first:0{size}}", f"{last:0{size}}", whole))
    return options


def _between(low: str, high: str, whole: int) -> str:
    """Digits of one length, with the point after `whole` of them. Zeros at the end of a fraction may go."""
    if not low:
        return ""
    if whole >= 0 and not low.strip("0") and not high.strip("9"):
        places = len(low) - whole
        return f"[0-9]{{{whole}}}" + (rf"(?:\.[0-9]{{1,{places}}})?" if places else "")
    first, last, zeros, nines = int(low[0]), int(high[0]), "0" * len(low[1:]), "9" * len(low[1:])
    if first == last:
        parts = [(first, last, low[1:], high[1:])]
    else:
        # Any digits may follow those from `start` to `end`.
        start, end = first + (low[1:] != zeros), last - (high[1:] != nines)
        parts = [
            (first, start - 1, low[1:], nines),
            (start, end, zeros, nines),
            (end + 1, last, zeros, high[1:]),
        ]
    options = "|".join(f"[{a}-{b}]{_between(x, y, whole - 1)}" for a, b, x, y in parts if a <= b)
    regex = (r"\." if whole == 0 else "") + f"(?:{options})"
    return f"(?:{regex})?" if whole <= 0 and not low.strip("0") else regex
