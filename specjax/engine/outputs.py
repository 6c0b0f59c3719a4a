"""One request's output as it grows: tokens to text, stop strings and counts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from specjax.core.protocols import PyTree
from specjax.engine.request import Request
from specjax.engine.results import FinishReason, Result, Stats

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Origin = Literal["accepted", "resampled", "bonus", "plain"]
_LONGEST_WAIT = 32  # tokens of unfinished characters, after which they are taken to be broken


class Piece(NamedTuple):
    text: str
    origin: Origin  # of the token that completed it


class RoundRecord(NamedTuple):
    tokens: int = 0
    proposed: int = 0
    accepted: int = 0
    scored: int = 0
    width: int = 0
    seconds: float = 0.0
    rows: int = 1  # the requests that shared it
    notes: PyTree = None  # from the loop's `trace_hook`
    metrics: Mapping[str, float] = {}  # the parts' own numbers


_UNMEASURED = RoundRecord()


class RequestOutput:
    def __init__(self, request: Request, tokenizer: "PreTrainedTokenizerBase | None") -> None:
        self.request, self.tokenizer = request, tokenizer
        self.tokens: list[int] = []
        self.rounds: list[RoundRecord] = []
        self.failure: str | None = None
        self.stats = Stats(prompt_tokens=len(request.prompt))
        self.finish_reason: FinishReason | None = None if request.budget else "length"
        # Special tokens are left out of the text, so a stop string that is one is found by its id.
        added = tokenizer.added_tokens_decoder if request.stop and tokenizer is not None else {}
        self._stop_tokens = {
            i for i, token in added.items() if token.special and token.content in request.stop
        }
        self._text = ""
        self._unread: list[Piece] = []  # the end of the text, which `take_pieces` has not given out
        self._context = self._decoded = 0  # tokens[_context:_decoded] gave the latest piece

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.failure)

    def add_round(
        self,
        tokens: list[int],
        proposed: int,
        accepted: int,
        at_leaf: bool = False,
        measured: RoundRecord = _UNMEASURED,
    ) -> None:
        """`measured` has all but the round's three counts, which end where the request does."""
        before = len(self.tokens)
        last: Origin = (
            "plain" if not proposed else "bonus" if at_leaf or accepted == proposed else "resampled"
        )
        for count, token in enumerate(tokens, 1):
            self._add_token(token, "accepted" if count <= accepted else last)
            if self.finish_reason:
                proposed, accepted = min(proposed, count), min(accepted, count)
                break
        self.rounds.append(RoundRecord(len(self.tokens) - before, proposed, accepted, *measured[3:]))
        self.stats.decode_seconds += self.rounds[-1].seconds
        self.stats.rounds += 1
        self.stats.plain_rounds += not self.rounds[-1].width
        self.stats.proposed += proposed
        self.stats.accepted += accepted

    def _add_token(self, token: int, origin: Origin) -> None:
        self.tokens.append(token)
        if token in self.request.end_tokens:
            self.finish_reason = "eos"
        elif token in self._stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.request.budget:
            self.finish_reason = "length"
        if self.tokenizer is not None:
            self._decode(len(self.tokens) - (self.finish_reason == "eos"), origin)

    def _decode(self, end: int, origin: Origin) -> None:
        # A token's text depends on the one before it, and a character can span several.
        known, grown = (self._text_of(self.tokens[self._context : stop]) for stop in (self._decoded, end))
        new = grown[len(known) :]
        if self._cut_at_stop(new, origin) or not new:
            return
        if self.finish_reason or not new.endswith("\ufffd") or end - self._decoded > _LONGEST_WAIT:
            self._text += new
            self._unread.append(Piece(new, origin))
            self._context, self._decoded = self._decoded, end

    def _text_of(self, tokens: list[int]) -> str:
        assert self.tokenizer is not None
        return str(
            self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def _cut_at_stop(self, new: str, origin: Origin) -> bool:
        text = self._text + new.rstrip("\ufffd")
        found = [text.find(stop, max(0, len(self._text) - len(stop))) for stop in self.request.stop]
        if max(found, default=-1) < 0:
            return False
        cut = min(at for at in found if at >= 0)
        self._unread, _ = _split([*self._unread, Piece(new, origin)], len(self._text) + len(new) - cut)
        self._text, self.finish_reason = text[:cut], "stop"
        return True

    def take_pieces(self) -> list[Piece]:
        """The text since the last call, less an ending that may yet turn out to begin a stop string."""
        stops = () if self.finish_reason else self.request.stop
        held = max(
            (n for stop in stops for n in range(len(stop)) if self._text.endswith(stop[:n])), default=0
        )
        ready, self._unread = _split(self._unread, held)
        return ready

    def result(self) -> Result:
        assert self.finish_reason is not None
        return Result(text=self._text, tokens=self.tokens, finish_reason=self.finish_reason, stats=self.stats)


def _split(pieces: list[Piece], ending: int) -> tuple[list[Piece], list[Piece]]:
    """The pieces before their last `ending` characters, and those characters."""
    before, after = [], []
    left = sum(len(piece.text) for piece in pieces) - ending
    for text, origin in pieces:
        before.append(Piece(text[: max(left, 0)], origin))
        after.append(Piece(text[max(left, 0) :], origin))
        left -= len(text)
    return [piece for piece in before if piece.text], [piece for piece in after if piece.text]
