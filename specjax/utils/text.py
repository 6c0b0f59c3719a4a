"""Keeps what users and models wrote from acting on whatever shows it."""

import re

# Control characters other than tab and newline, the marks that reorder text, and halves of surrogate pairs.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spells out whatever a terminal, a page or a plot would obey."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
