"""The tables between a target's tokens and those of a draft with another tokenizer."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int
from transformers import PreTrainedTokenizerBase

from specjax.models.checkpoints.tokenization import token_bytes
from specjax.utils.errors import SpecjaxError

MOST_PIECES = 8  # a longer token loses its middle, which costs only acceptance


class Translation(NamedTuple):
    """For each of the target's tokens."""

    columns: Int[Array | np.ndarray, " V"]  # the draft's token that proposes it, or -1
    pieces: Int[Array | np.ndarray, "V P"]  # what the draft reads for it: at least one token, and then -1


def _pieces(text: bytes, ids: dict[bytes, int]) -> list[int]:
    """The longest token each time. A tokenizer would want whole characters, and might add a space."""
    found = []
    while text:
        size = next((size for size in range(len(text), 0, -1) if text[:size] in ids), 0)
        found += [ids[text[:size]]] if size else []
        text = text[size or 1 :]
    return found[:1] + found[1:][1 - MOST_PIECES :]


def _special_pairs(target: PreTrainedTokenizerBase, draft: PreTrainedTokenizerBase) -> dict[int, int]:
    """Added tokens of one name, and then the two that end a text or begin it."""
    theirs = draft.get_added_vocab()
    pairs = {index: theirs[name] for name, index in target.get_added_vocab().items() if name in theirs}
    for ours, other in ((target.eos_token_id, draft.eos_token_id), (target.bos_token_id, draft.bos_token_id)):
        if None not in (ours, other) and ours not in pairs and other not in pairs.values():
            pairs[ours] = other
    return pairs


@functools.lru_cache(2)
def translation(
    target: PreTrainedTokenizerBase, draft: PreTrainedTokenizerBase, vocabulary: int, draft_vocabulary: int
) -> Translation:
    """Of tokens with the same bytes the last counts, as SentencePiece's lone bytes come first."""
    target_bytes = token_bytes(target)
    ids = {text: index for index, text in token_bytes(draft).items() if index < draft_vocabulary}
    shared = {text: index for index, text in target_bytes.items() if text in ids and index < vocabulary}
    if not shared:
        raise SpecjaxError(
            "the target and the draft have no token in common; choose another draft, or 'lookup'"
        )
    pairs = {index: ids[text] for text, index in shared.items()} | _special_pairs(target, draft)
    names = {index: name.encode() for name, index in target.get_added_vocab().items()}
    columns, pieces = np.full(vocabulary, -1, np.int32), np.full((vocabulary, MOST_PIECES), -1, np.int32)
    for index in range(vocabulary):
        if pairs.get(index, draft_vocabulary) < draft_vocabulary:
            columns[index] = pieces[index, 0] = pairs[index]
        else:
            found = _pieces(target_bytes.get(index) or names.get(index, b""), ids) or [0]
            pieces[index, : len(found)] = found
    return Translation(columns, pieces)
