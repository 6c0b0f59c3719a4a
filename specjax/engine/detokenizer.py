"""An answer's text, a token at a time, and the stop strings in it."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from specjax.engine.thoughts import Thought

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BROKEN = "\ufffd"  # what the bytes of an unfinished character decode to
_LONGEST_WAIT = 32  # tokens of unfinished characters, after which they are taken to be broken


@functools.lru_cache(16)
def _special_tokens(tokenizer: "PreTrainedTokenizerBase", size: int) -> dict[int, str]:
    """`size` tells a tokenizer from itself with more tokens."""
    return {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}


class Detokenizer:
    """The prompt's text and `text` together are what all their tokens decode to, without special tokens.

    But a `thought` first takes the reasoning out, which only its closing tag or a special token stops.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        prompt: Sequence[int],
        stops: Sequence[str] = (),
        thought: Thought | None = None,
    ) -> None:
        self.text, self.is_stopped = "", False
        self._tokenizer, self._stops, self._thought = tokenizer, stops, thought
        self._special = _special_tokens(tokenizer, len(tokenizer)) if stops or thought else {}
        # The raw text, which keeps special tokens, and the offset in `text` of each of its characters.
        self._raw, self._offsets = "", list[int]()
        # A mere part of a special token, such as ">", is not meant to stop at one.
        names = self._special.values()
        self._raw_stops = [x for x in stops if x in names or not any(x in name for name in names)]
        # A token's text depends on those before it, and a character can span several.
        self._before, self._pending = self._ending_of(prompt), list[int]()

    def _decoded(self, tokens: Sequence[int]) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(tokens), **options))

    def _ending_of(self, prompt: Sequence[int]) -> list[int]:
        """The last few tokens that have some text, from the start of a character."""
        for count in range(1, min(len(prompt), _LONGEST_WAIT)):
            if self._decoded(prompt[-count:])[:1] not in ("", _BROKEN):
                return list(prompt[-count:])
        return list(prompt[-8 * _LONGEST_WAIT :])

    def add(self, token: int | None, is_last: bool) -> str:
        """Gives the text that the token completes, even past a stop string. None is an end token."""
        self._pending += [] if token is None else [token]
        known, grown = self._decoded(self._before), self._decoded(self._before + self._pending)
        while known.endswith(_BROKEN) and not grown.startswith(known):  # a prompt may end inside a character
            known = known[:-1]
        new, special = grown[len(known) :], "" if token is None else self._special.get(token, "")
        is_whole = is_last or special or not new.endswith(_BROKEN) or len(self._pending) > _LONGEST_WAIT
        if is_whole and new:
            self._before, self._pending = self._pending, []
        if (thought := self._thought) and thought.phase != "answer":
            if not is_whole:
                return ""
            stand_in = "" if token is None else thought.stand_ins.get(token, "")
            marks = {stop.strip() for stop in self._stops} - {""}
            new = thought.answer_in(new + stand_in, is_last or special in marks, is_cut=token is not None)
            if thought.is_closed and thought.closing in marks:
                new, self.is_stopped = "", True
            self.is_stopped |= special in marks
        before = len(self.text), len(self._raw)
        self._append(new if is_whole else new.rstrip(_BROKEN), special)
        if cuts := self._cuts(*before):
            self.text, self.is_stopped = self.text[: min(cuts)], True
            return new
        if not is_whole:
            self.text, self._raw = self.text[: before[0]], self._raw[: before[1]]
            del self._offsets[before[1] :]
            return ""
        return new

    def _append(self, new: str, special: str) -> None:
        start, self.text = len(self.text), self.text + new
        if self._stops:
            self._raw += new + special
            self._offsets += [*range(start, len(self.text)), *[len(self.text)] * len(special)]

    def _cuts(self, searched: int, searched_raw: int) -> list[int]:
        plain = [self.text.find(stop, max(0, searched - len(stop))) for stop in self._stops]
        raw = [self._raw.find(stop, max(0, searched_raw - len(stop))) for stop in self._raw_stops]
        return [at for at in plain if at >= 0] + [self._offsets[at] for at in raw if at >= 0]

    def undecided(self) -> int:
        """How many characters at the end of `text` may yet turn out to begin a stop string."""
        plain = [n for x in self._stops for n in range(1, len(x)) if self.text.endswith(x[:n])]
        raw = [n for x in self._raw_stops for n in range(1, len(x)) if self._raw.endswith(x[:n])]
        return max([0, *plain, *(len(self.text) - self._offsets[-n] for n in raw)])
