"""Regexes as users write them, in the terms of the library that compiles them."""

import re
from itertools import accumulate

from specjax.utils.errors import SpecjaxError

LONGEST = 200_000  # characters
_ATOM = re.compile(
    r"\\[pPxu]\{[^}]*\}|\\x\w\w|\\u\w{4}|\\[pP]?.|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\]|.", re.S
)
# In Unicode's sense, each would take hundreds of states.
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
_ANCHORS = ("^", "$", r"\A", r"\Z", r"\z")
_UNESCAPED = r'[^"\\\x00-\x1F]'  # what a JSON string may hold as it is


def _atoms(pattern: str) -> list[str]:
    """Without anchors, as the whole text must match anyway."""
    atoms = _ATOM.findall(pattern)
    if min(accumulate((atom == "(") - (atom == ")") for atom in atoms), default=0) < 0:
        raise SpecjaxError(f"the regex {pattern!r:.80} closes a group that it has not opened; mend it")
    return [re.sub(r"\\.", lambda x: _ASCII.get(x[0], x[0]), atom) for atom in atoms if atom not in _ANCHORS]


def whole(pattern: str) -> str:
    return "".join(_atoms(pattern))


def within_string(pattern: str) -> str:
    """Only those of its matches that need no escape between JSON's quotes."""

    def narrowed(atom: str) -> str:
        if atom == ".":
            return _UNESCAPED
        is_plain = len(atom) == 1 and atom >= " " and atom != '"'
        return atom if is_plain else f"[{atom}&&{_UNESCAPED}]"

    return "".join(map(narrowed, _atoms(pattern)))


def literal(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
