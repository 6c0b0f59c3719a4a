"""Keeps finished answers by prompt, for drafts that copy from them."""

import threading
from collections.abc import Sequence

import numpy as np
from jax.sharding import Sharding
from jaxtyping import Int

from specjax.core.protocols.answers import LONGEST_MATCH, Answers, prompt_keys
from specjax.engine import hosts
from specjax.utils.errors import SpecjaxError

MOST_ANSWERS = 16  # to one prompt
MOST_PROMPTS, MOST_TOKENS = 2**12, 2**21  # in all, which is 8 MiB


class History:
    """The prompt that has gone longest without an answer is forgotten first."""

    def __init__(self) -> None:
        self._texts: dict[int, Int[np.ndarray, " T"]] = {}
        self._size, self._placed, self._lock = 0, dict[Sharding, Answers](), threading.RLock()

    def add(self, prompt: Sequence[int], answer: Sequence[int]) -> None:
        """Both are token ids, with no padding. `generate` and `stream` do this themselves."""
        prompt_ids, answer_ids = _ids("prompt", prompt), _ids("answer", answer)
        key = int(prompt_keys(prompt_ids[None], np.array([len(prompt_ids)]))[0])
        with self._lock:
            before = self._texts.pop(key, prompt_ids[:0])
            text = np.concatenate([before, [-1], prompt_ids[-LONGEST_MATCH:], answer_ids], dtype=np.int32)
            self._texts[key] = text[np.flatnonzero(text < 0)[-MOST_ANSWERS:][0] :][-MOST_TOKENS:].copy()
            self._size += len(self._texts[key]) - len(before)
            while len(self._texts) > MOST_PROMPTS or self._size > MOST_TOKENS:
                self._size -= len(self._texts.pop(next(iter(self._texts))))
            self._placed = {}

    def clear(self) -> None:
        with self._lock:
            self._texts, self._size, self._placed = {}, 0, {}

    def answers(self) -> Answers:
        keys, tokens = np.zeros(MOST_PROMPTS, np.uint32), np.zeros(MOST_TOKENS, np.int32)
        bounds = np.zeros(MOST_PROMPTS + 1, np.int32)
        with self._lock:
            if texts := list(self._texts.values()):
                keys[: len(texts)] = list(self._texts)
                bounds[1 : len(texts) + 1] = np.cumsum(list(map(len, texts)))
                np.concatenate(texts, out=tokens[: self._size])
        return Answers(keys, bounds, tokens)

    def on(self, sharding: Sharding) -> Answers:
        """They are sent to the devices once after each change."""
        with self._lock:
            if sharding not in self._placed:
                self._placed[sharding] = hosts.to_devices(self.answers(), sharding)
            return self._placed[sharding]


def _ids(name: str, given: Sequence[int]) -> Int[np.ndarray, " T"]:
    ids = np.asarray(given)
    if ids.ndim != 1 or (
        ids.size and (ids.dtype.kind not in "iu" or not 0 <= ids.min() <= ids.max() < 2**31)
    ):
        raise SpecjaxError(f"the {name} is {given!r:.80}; give a list of token ids, with no padding")
    return ids.astype(np.int32)
