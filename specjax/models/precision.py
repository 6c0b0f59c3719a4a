"""Which matrices are worth more bits than were asked for."""

import re

_VOCABULARY, _VALUES = re.compile(r"embed_tokens|lm_head"), re.compile(r"\bv_proj")


def bits_for(asked: int, name: str, layer: int | None, depth: int) -> int:
    """4 or 8, for the weight of that name. `layer` is None outside the layers."""
    # Attention's values are few and cause much of the error. Those of the last layers cause little of it.
    is_sensitive = _VOCABULARY.search(name) or (_VALUES.search(name) and (layer or 0) < 0.75 * depth)
    return 8 if is_sensitive else asked
