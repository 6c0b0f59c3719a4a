"""Several drafts on the same answers, and where each loses."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from specjax.engine.outputs import RequestOutput
from specjax.engine.request import Request
from specjax.engine.runner import ModelRunner
from specjax.inputs.config_files import ConfigSource
from specjax.runs.figures import FEW_ROUNDS, Figure, colour, draw_rates, new_figure
from specjax.runs.intervals import rate
from specjax.study import evidence, tables
from specjax.study.bench import Bench
from specjax.study.cells import label_of, may_branch
from specjax.study.config import read_with_plain_logits
from specjax.utils.errors import SpecjaxError
from specjax.utils.files import Json
from specjax.utils.values import choice

KINDS = ["word", "rest of a word", "number", "punctuation", "white space", "end"]
AXES = {"depth": "Depth in the draft", "place": "Place in the answer", "kind": "Kind of token"}
AXES |= {"entropy": "The target's entropy, in nats"}
_EDGES = {"place": [1, *(2**power for power in range(2, 31))], "entropy": [0, 0.1, 0.5, 1, 2, 3, np.inf]}
_COLUMNS = ["category", "prompt_id", "place", "depth", "token", "text", "kind", "entropy", "guess", "missed"]


@dataclass(frozen=True)
class Replay:
    """What `replay` found: where each draft guessed the target's token, and where it missed.

    Columns:
        place, depth: Its position in the answer, and in the draft.
        text, kind, entropy: What it spells, its kind, and the target's entropy before sampling settings.
        guess, missed: The draft's guess, and whether it missed. A tree misses if no child is the token.
    """

    #: A row for each token of an answer that a draft guessed at, with no miss before it in its round.
    tokens: pd.DataFrame

    def losses(self, by: str) -> pd.DataFrame:
        """The rate of misses and their share, by "depth", "place", "kind", "entropy" or "category"."""
        column = self.tokens[choice("by", by, [*AXES, "category"])]
        groups = pd.cut(column, _EDGES[by], right=False) if by in _EDGES else column
        rows = []
        for (cell, group), own in self.tokens.groupby(["cell", groups], observed=True):
            terms = own.groupby("prompt_id").missed.agg(["sum", "size"]).to_numpy()
            rows.append([cell, group, len(own), own.missed.sum(), *rate(terms)])
        frame = pd.DataFrame(rows, columns=["cell", by, "guesses", "misses", "rate", "rate_low", "rate_high"])
        return frame.assign(share=frame.misses / frame.groupby("cell").misses.transform("sum"))

    def plot(self) -> Figure:
        """The rate of misses along each of the four, with 95% intervals."""
        with new_figure(2, 6, 2, sharey=True) as (figure, axes):
            for ax, (by, title) in zip(axes, AXES.items(), strict=True):
                frame, cells = self.losses(by), self.tokens.cell.cat.categories
                groups = pd.Index(sorted(set(frame[by]), key=KINDS.index if by == "kind" else None))
                for cell, rows in frame.groupby("cell"):
                    index = cells.get_loc(cell)
                    x = groups.get_indexer(rows[by]) + 0.4 * ((index + 0.5) / len(cells) - 0.5)
                    draw_rates(ax, x, rows.rate, rows.guesses, str(cell), colour(index), joined=by != "kind")
                    is_firm = (rows.guesses >= FEW_ROUNDS).to_numpy()
                    ax.vlines(
                        x[is_firm], rows.rate_low[is_firm], rows.rate_high[is_firm], colour(index), lw=1
                    )
                names = [f"{x.left:g}+" if by in _EDGES else str(x).replace(" ", "\n", 1) for x in groups]
                ax.set_xticks(range(len(groups)), names, fontsize=7.5)
                ax.set(xlabel=title, ylim=(-0.02, 1.02))
            for ax in axes[::2]:
                ax.set_ylabel("Misses, of the guesses there")
        return figure


def replay(config: ConfigSource = None, **changes: Any) -> Replay:
    """Has every cell of an experiment draft the same first turns. Nothing is timed or stored.

    Under the coupled verifier a seed fixes the answer, whatever the draft.
    """
    if changes.setdefault("verifier", "coupled") != "coupled":
        raise SpecjaxError("only the coupled verifier gives every draft the same answers; leave verifier out")
    own = {"lookup": False} if config is None else {}
    bench = Bench(read_with_plain_logits("a replay", config, own | changes))
    experiment, rows, entropies = bench.experiment, [], dict[tuple, np.ndarray]()
    cells = list(dict.fromkeys(cell.at_full_batch for cell in experiment.cells))
    for cell in cells:
        conversations, seed = bench.conversations(cell), experiment["seed"][0]
        requests = [bench.request(cell, seed, each, [], trace=True) for each in conversations]
        for each, output in zip(conversations, bench.answer(cell, requests), strict=True):
            if output.failure:
                raise SpecjaxError(f"prompt {each.prompt_id}: {output.failure}")
            if (key := (cell.baseline, each.prompt_id, *output.tokens)) not in entropies:
                entropies[key] = _entropies(bench.runner(cell.baseline), output.request, output.tokens)
            about = {"cell": cells.index(cell), "category": each.category, "prompt_id": each.prompt_id}
            rows += [about | row for row in _guesses(output, entropies[key])]
    if not rows:
        raise SpecjaxError("no draft guessed at any token; give another draft, or longer answers")
    lookups = [label_of("lookup", may_branch(x.columns) and experiment.value(x, "lookup")) for x in cells]
    labels = tables.labels(pd.DataFrame([x.columns for x in cells]).assign(lookup=lookups), also=["draft"])
    frame = pd.DataFrame(rows, columns=["cell", *_COLUMNS])
    kinds = pd.Categorical(frame.kind, KINDS)
    return Replay(frame.assign(cell=pd.Categorical.from_codes(frame.cell, labels), kind=kinds))


def _entropies(runner: ModelRunner, request: Request, answer: list[int]) -> Float[np.ndarray, " T"]:
    """Before the sampling settings, so that it tells something at temperature 0 too."""
    raw = request.with_params(**evidence.UNFILTERED, repetition_penalty=1.0)
    found = np.zeros(len(answer))
    for logp, index in evidence.distributions(runner, raw, answer):
        found[index[index >= 0]] = special.entr(special.softmax(np.asarray(logp)[index >= 0], -1)).sum(-1)
    return found


def _guesses(output: RequestOutput, entropies: Float[np.ndarray, " T"]) -> Iterator[Json]:
    trace, tokenizer = output.result().trace, output.tokenizer
    assert trace is not None
    texts = [tokenizer.decode([x]) if tokenizer else str(x) for x in output.tokens]
    starts = [0, *itertools.accumulate(record.tokens for record in output.rounds)]
    for number, nodes in trace.groupby("round"):
        path = [0, *nodes.node[nodes.accepted]]
        for depth, at in enumerate(range(starts[number - 1], starts[number]), 1):
            if len(children := nodes[nodes.parent == path[depth - 1]]):
                token, missed = output.tokens[at], depth == len(path)
                yield {
                    "place": at + 1,
                    "depth": depth,
                    "token": token,
                    "text": texts[at],
                    "kind": "end" if token in output.request.end_tokens else _kind(output, at),
                    "entropy": entropies[at],
                    "guess": children.text.iloc[0] if missed else texts[at],
                    "missed": missed,
                }


def _kind(output: RequestOutput, at: int) -> str:
    """Decoded with the token before it, as some tokenizers drop a leading space."""
    if output.tokenizer is None:
        return "number"
    earlier = output.tokens[max(at - 1, 0) : at]
    before = str(output.tokenizer.decode(earlier))
    text = str(output.tokenizer.decode([*earlier, output.tokens[at]]))[len(before) :] or "\ufffd"
    if text.isspace():
        return "white space"
    if "\ufffd" in text or (text[0].isalpha() and before[-1:].isalpha()):  # the first is a character's bytes
        return "rest of a word"
    return (
        "word" if any(map(str.isalpha, text)) else "number" if any(map(str.isdigit, text)) else "punctuation"
    )
