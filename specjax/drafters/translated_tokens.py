"""The tables between a target's tokens and those of a draft with another tokenizer."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from specjax.models.checkpoints.spelling import token_bytes
from specjax.utils.errors import SpecjaxError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MOST_PIECES = 8  # a longer token loses its middle, which costs only acceptance


class Translation(NamedTuple):
    """For each of the target's tokens."""

    columns: Int[Array | np.ndarray, " V"]  # the draft's token that proposes it, or -1
    pieces: Int[Array | np.ndarray, "V P"]  # what the draft reads for it: at least one token, and then -1


def _pieces(spelt: bytes, ids: dict[bytes, int]) -> list[int]:
    """The longest token each time. A tokenizer would want whole characters, and might add a space."""
    found = []
    while spelt:
        size = next((size for size in range(len(spelt), 0, -1) if spelt[:size] in ids), 0)
        found += [ids[spelt[:size]]] if size else []
        spelt = spelt[size or 1 :]
    return found[:1] + found[1:][1 - MOST_PIECES :]


def _special_pairs(target: "PreTrainedTokenizerBase", draft: "PreTrainedTokenizerBase") -> dict[int, int]:
    """Added tokens of one name, and then the two that end a text or begin it."""
    theirs = draft.get_added_vocab()
    pairs = {index: theirs[name] for name, index in target.get_added_vocab().items() if name in theirs}
    for ours, other in ((target.eos_token_id, draft.eos_token_id), (target.bos_token_id, draft.bos_token_id)):
        if None not in (ours, other) and ours not in pairs and other not in pairs.values():
            pairs[ours] = other
    return pairs


@functools.lru_cache(2)
def translation(
    target: "PreTrainedTokenizerBase",
    draft: "PreTrainedTokenizerBase",
    vocabulary: int,
    draft_vocabulary: int,
) -> Translation:
    """Of tokens that spell the same bytes the last counts, as SentencePiece's lone bytes come first."""
    spelling = token_bytes(target)
    ids = {spelt: index for index, spelt in token_bytes(draft).items() if index < draft_vocabulary}
    shared = {spelt: index for index, spelt in spelling.items() if spelt in ids and index < vocabulary}
    if not shared:
        raise SpecjaxError(
            "the target and the draft have no token in common; choose another draft, or 'lookup'"
        )
    pairs = {index: ids[spelt] for spelt, index in shared.items()} | _special_pairs(target, draft)
    names = {index: name.encode() for name, index in target.get_added_vocab().items()}
    columns, pieces = np.full(vocabulary, -1, np.int32), np.full((vocabulary, MOST_PIECES), -1, np.int32)
    for index in range(vocabulary):
        if pairs.get(index, draft_vocabulary) < draft_vocabulary:
            columns[index] = pieces[index, 0] = pairs[index]
        else:
            found = _pieces(spelling.get(index) or names.get(index, b""), ids) or [0]
            pieces[index, : len(found)] = found
    return Translation(columns, pieces)
