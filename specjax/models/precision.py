"""Which matrices are worth more bits than were asked for."""

import re

_SENSITIVE = re.compile(r"embed_tokens|lm_head|\bv_proj")


def bits_for(asked: int, name: str, layer: int | None, depth: int) -> int:
    """4 or 8, for the weight of that name. `layer` is None outside the layers."""
    return 8 if _SENSITIVE.search(name) else asked
