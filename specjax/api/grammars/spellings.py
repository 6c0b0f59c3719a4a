"""A vocabulary's bytes, laid out to be walked through an automaton."""

import functools

import numpy as np
from jaxtyping import Int
from transformers import PreTrainedTokenizerBase

from specjax.engine.thoughts import FIRST_LETTER, as_bytes
from specjax.models.checkpoints.spelling import token_bytes


class Spellings:
    """Special tokens add nothing, and so have none, but for those that mark a thought."""

    def __init__(self, texts: list[bytes]) -> None:
        self.lengths = np.array([len(text) for text in texts])
        self.starts = self.lengths.cumsum() - self.lengths
        self.bytes = np.frombuffer(b"".join(texts) + b"\0", np.uint8)
        self.ids = {text: token for token, text in enumerate(texts) if text}
        first = np.where(self.lengths > 0, self.bytes[self.starts].astype(int), -1)
        self.by_first_byte = [np.flatnonzero(first == byte) for byte in range(256)]

    def walk(self, moves: Int[np.ndarray, "S 257"], states: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Where each token leads from its state, or -1."""
        states = np.where(self.lengths[tokens] > 0, states, -1)
        going, step = np.flatnonzero(states >= 0), 0
        while len(going):
            states[going] = moves[states[going], self.bytes[self.starts[tokens[going]] + step]]
            step += 1
            going = going[(states[going] >= 0) & (self.lengths[tokens[going]] > step)]
        return states


@functools.lru_cache(4)
def spellings_of(
    tokenizer: PreTrainedTokenizerBase, vocabulary: int, letters: tuple[tuple[int, str, str], ...] = ()
) -> Spellings:
    """`letters` are those of `Marks`."""
    texts = {token: text for token, text in token_bytes(tokenizer).items() if max(text) < FIRST_LETTER}
    texts |= {token: as_bytes(letter) for token, _, letter in letters}
    return Spellings([texts.get(token, b"") for token in range(vocabulary)])
