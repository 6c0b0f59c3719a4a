"""Regexes as users write them, in the terms of the library that compiles them."""

import re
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


def _atoms(pattern: str) -> list[str]:
    """Without anchors, as the whole text must match anyway."""
    atoms = _ATOM.findall(pattern)
    if min(accumulate(x.count("(") - x.count(")") for x in atoms if x[0] in "()"), default=0) < 0:
        raise SpecjaxError(f"the regex {pattern!r:.80} closes a group that it has not opened; mend it")
    if found := next(filter(_UNSUPPORTED.match, atoms), None):
        remedy = "use no look-around, backreference or \\b"
        raise SpecjaxError(f"the regex {pattern!r:.80} has {found}, which is not supported; {remedy}")
    if _has_inner(_STARTS, atoms, "(") or _has_inner(_ENDS, atoms[::-1], ")"):
        raise SpecjaxError(
            f"the regex {pattern!r:.80} has an anchor within its text; put ^ and $ at its ends"
        )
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
