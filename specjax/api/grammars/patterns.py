"""Regexes in the dialect that outlines-core compiles: for users' patterns, string formats and numbers."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate

from specjax.utils.errors import SpecjaxError

LONGEST = 200_000  # characters
_FLAGS = re.compile(r"\(\?[a-zA-Z-]+\)")
# An escape, a class, flags, a group's opening, its closing with the sign of a repeat, or a character.
_ATOM = re.compile(
    r"\\[pPxu]\{[^}]*\}|\\x\w\w|\\u\w{4}|\\[pP]?.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]"
    rf"|{_FLAGS.pattern}|\(\?(?:<?[=!]|[a-zA-Z-]*:|P?<\w+>)|\)[*+?{{]|.",
    re.S,
)
_REPEATED, _UNSUPPORTED = re.compile(r"\)[*+{]"), re.compile(r"\(\?<?[=!]|\\[1-9bBck]")
# In Unicode's sense, each would take hundreds of states.
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
_STARTS, _ENDS = {"^", r"\A"}, {"$", r"\Z", r"\z"}
# What a JSON string may hold as it is, less what regex dialects disagree about as a space or a line's end.
_UNESCAPED = r'[^"\\\x00-\x1F\x85\u2028\u2029\uFEFF]'
_ESCAPED = {'"': r'\\"', r"\"": r'\\"', r"\\": r"\\\\", r"\n": r"\\n", r"\r": r"\\r", r"\t": r"\\t"}

_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:[1-9][0-9]{{3}}-(?:{_DAY})|(?:[1-9][0-9]{_FOURS}|(?:[2468][048]|[13579][26])00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_CLOCK})"
_HEX, _BYTE = "[0-9a-f]", "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"(?:[a-z0-9]{1,20}(?:-[a-z0-9]{1,20})?\.){1,3}[a-z]{2,12}"
# Each format's usual forms, and their least and most characters. outlines-core's own allow invalid values.
FORMATS = {
    "date": (_DATE, 10, 10),
    "time": (_TIME, 9, 21),
    "date-time": (f"{_DATE}T{_TIME}", 20, 32),
    "uuid": (f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", 36, 36),
    "uuid4": (f"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}", 36, 36),
    "ipv4": (rf"{_BYTE}(?:\.{_BYTE}){{3}}", 7, 15),
    "hostname": (_HOST, 4, 138),
    "email": (f"[A-Za-z0-9]{{1,20}}(?:[._+-][A-Za-z0-9]{{1,20}}){{0,2}}@{_HOST}", 6, 201),
    "uri": (f"https?://{_HOST}(?:/[A-Za-z0-9._~/?=&+-]{{0,100}})?", 11, 247),
}

DIGITS = 19  # of a bounded number, before the point
PLACES, MOST_PLACES = 6, 20  # after it; there are more than the first only if a bound has more


def _atoms(pattern: str) -> list[str]:
    """Without anchors, as the whole text must match anyway."""
    atoms = _ATOM.findall(pattern)
    if min(accumulate(x.count("(") - x.count(")") for x in atoms if x[0] in "()"), default=0) < 0:
        raise SpecjaxError(f"the regex {pattern!r:.80} closes a group that it has not opened; mend it")
    if found := next(filter(_UNSUPPORTED.match, atoms), None):
        remedy = "use no look-around, backreference or \\b"
        raise SpecjaxError(f"the regex {pattern!r:.80} has {found}, which is not supported; {remedy}")
    if _has_inner(_STARTS, atoms, "(") or _has_inner(_ENDS, atoms[::-1], ")"):
        remedy = "put ^ and $ at its ends"
        raise SpecjaxError(f"the regex {pattern!r:.80} has an anchor within its text; {remedy}")
    return [re.sub(r"\\.", lambda x: _ASCII.get(x[0], x[0]), x) for x in atoms if x not in _STARTS | _ENDS]


def _has_inner(anchors: set[str], atoms: list[str], opening: str) -> bool:
    """Can text come before one of these anchors, in a reading from this side?"""
    groups, is_bare = [("", True)], True  # each open group's first atom, and whether nothing came before it
    anchored = 0  # how many of the open groups hold an anchor
    for atom in atoms:
        if _FLAGS.fullmatch(atom):
            continue
        if atom.startswith(opening):
            groups.append((atom, is_bare))
        elif atom.startswith(("(", ")")) and len(groups) > 1:
            if anchored >= len(groups) and _REPEATED.match(groups[-1][0] if opening == ")" else atom):
                return True
            groups.pop()
            is_bare, anchored = False, min(anchored, len(groups))
        elif atom in anchors:
            if not is_bare:
                return True
            anchored = len(groups)
        else:
            is_bare = atom == "|" and groups[-1][1]
    return False


def whole(pattern: str) -> str:
    return "".join(_atoms(pattern))


def within_string(pattern: str) -> str:
    """Its matches between JSON's quotes. Where one end alone is anchored, any text may lie at the other."""

    def narrowed(atom: str) -> str:
        if atom == ".":
            return _UNESCAPED
        if atom in _ESCAPED:
            return f"(?-i:{_ESCAPED[atom]})"
        is_plain = atom[0] in "()" or (len(atom) == 1 and atom >= " ")
        return atom if is_plain else f"[{atom}&&{_UNESCAPED}]"

    starts, ends = (not anchors.isdisjoint(_ATOM.findall(pattern)) for anchors in (_STARTS, _ENDS))
    before, after = (f"{_UNESCAPED}*" * is_open for is_open in (ends > starts, starts > ends))
    return f"{before}(?:{''.join(map(narrowed, _atoms(pattern)))}){after}"


def literal(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def numbers_within(bounds: Mapping[str, float], is_integer: bool) -> list[str]:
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
    # Any digits may follow those from `start` to `end`.
    start, end = first + (low[1:] != zeros), last - (high[1:] != nines)
    parts = [(first, start - 1, low[1:], nines), (start, end, zeros, nines), (end + 1, last, zeros, high[1:])]
    if first == last:
        parts = [(first, last, low[1:], high[1:])]
    options = "|".join(f"[{a}-{b}]{_between(x, y, whole - 1)}" for a, b, x, y in parts if a <= b)
    regex = (r"\." if whole == 0 else "") + f"(?:{options})"
    return f"(?:{regex})?" if whole <= 0 and not low.strip("0") else regex
