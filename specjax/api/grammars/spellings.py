"""The names by which `api.requests` knows a vocabulary's token bytes."""

from specjax.api.grammars.automata import TokenBytes as Spellings
from specjax.api.grammars.automata import token_bytes_of as spellings_of

__all__ = ["Spellings", "spellings_of"]
