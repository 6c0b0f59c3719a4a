"""One request's output as it grows: from a call's trace to its tokens, text, stop strings and counts."""

import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import jax
import numpy as np

from specjax.core.protocols import PyTree
from specjax.engine.detokenizer import Detokenizer
from specjax.engine.request import Request
from specjax.engine.results import FinishReason, Result, Stats
from specjax.engine.thoughts import Thought
from specjax.engine.transfer import Report
from specjax.utils.errors import SpecjaxError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Origin = Literal["accepted", "resampled", "bonus", "plain"]
TRACE_COLUMNS = dict.fromkeys(("round", "node", "parent", "depth", "token"), "int64")
TRACE_COLUMNS |= {"p": "float64", "q": "float64", "rank": "int64", "accepted": "bool", "text": "str"}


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
        self.logprobs: list[tuple[float, dict[int, float]]] = []  # may run on past a stop string
        self.rounds: list[RoundRecord] = []
        self._nodes: list[tuple] = []  # as TRACE_COLUMNS
        self.failure: str | None = None
        self.row = 0  # of the batch, while it runs
        self.max_written = 0  # as `Prefix.max_written`, of the prefix that it went on from
        self.stats = Stats(prompt_tokens=len(request.prompt))
        self.finish_reason: FinishReason | None = (
            "error" if request.error else None if request.budget else "length"
        )
        marks = request.thought_marks
        self._thought = Thought(marks, is_strict=request.params.regex is not None) if marks else None
        self._text = (
            None
            if tokenizer is None
            else Detokenizer(tokenizer, request.prompt, request.params.stop or (), self._thought)
        )
        self._unread: list[Piece] = []  # the end of the text, which `take_pieces` has not given out

    @property
    def has_ended(self) -> bool:
        return bool(self.finish_reason or self.failure)

    @property
    def reasoning(self) -> str | None:
        """So far. It only ever grows at its end."""
        return self._thought.text if self._thought else None

    @property
    def has_ended_in_thought(self) -> bool:
        if self._thought and self._thought.phase == "thought":
            return True
        return self.finish_reason == "length" and self.reasoning is not None and not self.result().text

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

    def add_nodes(self, drafts: Iterable[tuple], accepted: list[int]) -> None:
        """Those of the latest round, as the fields of `Nodes`. Node 0 is the last token before the round."""
        depths = [0]
        for node, (token, parent, p, q, rank) in enumerate(drafts, 1):
            depths.append(depths[parent] + 1)
            text = self._spelt(token)
            self._nodes.append(
                (len(self.rounds), node, parent, depths[-1], token, p, q, rank, node in accepted, text)
            )

    def _spelt(self, token: int) -> str:
        return str(self.tokenizer.decode([token]) if self.tokenizer else token)

    def _add_token(self, token: int, origin: Origin) -> None:
        self.tokens.append(token)
        if token in self.request.end_tokens:
            self.finish_reason = "eos"
        elif len(self.tokens) == self.request.budget:
            self.finish_reason = "length"
        if (text := self._text) is None:
            return
        before = len(text.text)
        if new := text.add(None if self.finish_reason == "eos" else token, bool(self.finish_reason)):
            self._unread.append(Piece(new, origin))
        if text.is_stopped:
            self._unread, _ = _split(self._unread, before + len(new) - len(text.text))
            self.finish_reason = "stop"

    def take_pieces(self) -> list[Piece]:
        """The text since the last call, less an ending that may yet turn out to begin a stop string."""
        held = 0 if self.finish_reason or self._text is None else self._text.undecided()
        ready, self._unread = _split(self._unread, held)
        return ready

    def _trace(self) -> dict[str, Any]:
        import pandas as pd  # slow to import

        frame = pd.DataFrame(self._nodes, columns=list(TRACE_COLUMNS)).astype(TRACE_COLUMNS)
        ends = zip(self.rounds, np.cumsum([each.tokens for each in self.rounds]), strict=True)
        own = [self._spelt(self.tokens[end - 1]) if x.tokens > x.accepted else None for x, end in ends]
        return {"trace": frame, "_pieces": list(self._unread), "_own": own}

    def result(self) -> Result:
        assert self.finish_reason is not None
        kept, is_asked = self.logprobs[: len(self.tokens)], self.request.params.logprobs is not None
        return Result(
            text="" if self._text is None else self._text.text,
            reasoning=self.reasoning,
            tokens=self.tokens,
            finish_reason=self.finish_reason,
            stats=self.stats,
            logprobs=[chosen for chosen, _ in kept] if is_asked else None,
            top_logprobs=[top for _, top in kept] if is_asked else None,
            seed=self.request.params.seed or 0,
            error=self.request.error,
            **self._trace() if self.request.params.trace else {},
        )


def _split(pieces: list[Piece], ending: int) -> tuple[list[Piece], list[Piece]]:
    """The pieces before their last `ending` characters, and those characters."""
    before, after = [], []
    left = sum(len(piece.text) for piece in pieces) - ending
    for text, origin in pieces:
        before.append(Piece(text[: max(left, 0)], origin))
        after.append(Piece(text[max(left, 0) :], origin))
        left -= len(text)
    return [piece for piece in before if piece.text], [piece for piece in after if piece.text]


def record_rounds(output: RequestOutput, report: Report, row: int, rows: int) -> None:
    """As far as the request's end. `rows` is the number of requests that shared the call."""
    trace, own = report.trace, (slice(report.rounds), row)
    fields = trace.tokens, trace.count, trace.failed, trace.at_leaf
    counts = trace.proposed, trace.accepted, trace.scored, trace.width
    metrics = {name: values[own].astype(float).tolist() for name, values in trace.metrics.items()}
    # Copies, or a request's notes would keep every call's whole trace alive.
    notes, structure = jax.tree.flatten(trace.notes)
    notes = [np.array(leaf[own]) for leaf in notes]

    columns = zip(*(field[own].tolist() for field in fields + counts), strict=True)
    for index, (nodes, count, failed, at_leaf, proposed, accepted, scored, width) in enumerate(columns):
        if failed:
            output.failure = (
                "the target's logits are not finite, or no token is allowed; check its weights for NaN or "
                "infinity, and that logit_bias, the grammar and any processors leave a token"
            )
            return
        tokens = nodes[:count]
        if min(tokens, default=0) < 0:
            raise SpecjaxError(f"the verifier gave the token id {min(tokens)}; mend `verify`")
        measured = RoundRecord(
            scored=scored,
            width=width,
            seconds=report.seconds / report.rounds,
            rows=rows,
            notes=jax.tree.unflatten(structure, [leaf[index] for leaf in notes]),
            metrics={name: values[index] for name, values in metrics.items()},
        )
        if trace.logprobs is not None and (top := output.request.params.logprobs) is not None:
            for chosen, ids, values in zip(
                *(x[index, row, :count].tolist() for x in trace.logprobs), strict=True
            ):
                best = zip(ids[:top], values[:top], strict=True)
                output.logprobs.append((chosen, {token: x for token, x in best if x > -math.inf}))
        output.add_round(tokens, proposed, accepted, at_leaf, measured)
        if trace.nodes is not None:
            drafts = zip(*(x[index, row, : scored - 1].tolist() for x in trace.nodes), strict=True)
            output.add_nodes(drafts, trace.path[index, row, 1 : output.rounds[-1].accepted + 1].tolist())
        if output.finish_reason:
            return


def tokens_of(report: Report, row: int) -> list[int]:
    tokens, counts = (x[: report.rounds, row] for x in (report.trace.tokens, report.trace.count))
    return tokens[np.arange(tokens.shape[1]) < counts[:, None]].tolist()
