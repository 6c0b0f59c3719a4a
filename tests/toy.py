"""Models that are tables, so that the distribution of whole sequences can be enumerated."""

import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from specjax.engine import blank_rows
from specjax.loop import TRACE_ROUNDS, Params
from specjax.protocols import Span

FALSE_ALARM = 1e-4  # a right implementation has a smaller p-value this often
CAUGHT = 1e-9  # a wrong one must have a smaller p-value than this


class TableModel:
    """Logits are `table[token before last, last token]`. The earlier one is read from the cache."""

    def __init__(self, table):
        self.params = jnp.asarray(table)
        self.vocabulary = self.logit_width = self.params.shape[-1]

    def init_cache(self, rows, capacity):
        return jnp.zeros((rows, capacity), jnp.int32)

    def forward(self, params, cache, span):
        slots = jnp.where(span.live, span.positions, cache.shape[1])
        cache = jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop"))(cache, slots, span.tokens)
        before = jnp.take_along_axis(cache, span.positions - 1, 1, mode="clip")
        return params.at[before, span.tokens].get(mode="clip"), cache

    def unembed(self, params, hidden, live):
        return hidden

    def next_logits(self, text):
        return np.asarray(self.params, np.float64)[tuple(np.minimum(text[-2:], len(self.params) - 1))]


def random_table(seed, vocabulary=3):
    return TableModel(np.random.default_rng(seed).normal(size=(vocabulary,) * 3).astype("f"))


def fixed_table(*probabilities):
    """The same distribution after every text."""
    return TableModel(np.log(np.maximum([[probabilities]], 1e-300)).astype("f"))


def filtered(logits, text, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    """The filters by sorting, in float64: another way than the package's."""
    logits, seen = np.array(logits, np.float64), list(set(text))
    logits[seen] *= np.where(logits[seen] < 0, repetition_penalty, 1 / repetition_penalty)
    if temperature == 0:
        return np.eye(len(logits))[logits.argmax()]
    order = np.argsort(-logits)
    ranked = special.softmax(logits[order[: top_k or None]] / temperature)
    ranked = ranked * ((ranked.cumsum() - ranked < top_p) & (ranked >= min_p * ranked[0]))
    return np.bincount(order[: len(ranked)], ranked / ranked.sum(), len(logits))


def enumerate_exactly(next_logits, prompt, budget, end=None, **settings):
    """The probability of every answer that can occur."""
    answers, growing = {}, [((), 1.0)]
    while growing:
        answer, probability = growing.pop()
        if len(answer) == budget or answer[-1:] == (end,):
            answers[answer] = probability
            continue
        text = [*prompt, *answer]
        following = filtered(next_logits(text), text, **settings)
        growing += [
            ((*answer, int(t)), probability * following[t]) for t in np.flatnonzero(following > 1e-100)
        ]
    return answers


@functools.cache
def _programs(loop):
    def start(params, rows, chunk):
        return loop.prefill(params, loop.init(rows), chunk)

    return jax.jit(start), jax.jit(loop.run)


def sample(loop, prompt, budget, count=20_000, end=None, capacity=16, seed=0, **settings):
    """Answers from the real loop, a row for each, and the trace's first round."""
    rows = blank_rows(count, capacity, loop.target.logit_width)
    rows.tokens[:, : len(prompt)], rows.length[:], rows.limit[:] = prompt, len(prompt), len(prompt) + budget
    rows.active[:] = rows.seen[:, prompt] = True
    rows.seed[:] = np.random.default_rng(seed).integers(2**32, size=(count, 2))
    if end is not None:
        rows.is_end[:, end] = True
    for name, value in ({"temperature": 1.0} | settings).items():
        getattr(rows.settings, name)[:] = value

    params, (start, run) = Params(loop.target.params, loop.drafter.params), _programs(loop)
    state = start(params, rows, Span(rows.tokens[:, : len(prompt)], rows.length * 0, rows.length - 1))
    first_round = None
    while state.rows.active.any():
        state, trace, _ = run(params, state, TRACE_ROUNDS)
        first_round = first_round or jax.tree.map(lambda field: np.asarray(field)[0], trace)
    texts = zip(state.rows.tokens.tolist(), state.rows.length.tolist(), strict=True)
    return [tuple(text[len(prompt) : length]) for text, length in texts], first_round


def p_value(answers, exact):
    """Pearson's test, with rare answers pooled. An impossible answer fails it outright."""
    counts = Counter(answers)
    if not counts.keys() <= exact.keys():
        return 0.0
    cells = [[0.0, 0]]
    for answer in sorted(exact, key=exact.get):
        if cells[-1][0] >= 10:
            cells.append([0.0, 0])
        cells[-1][0] += exact[answer] * len(answers)
        cells[-1][1] += counts[answer]
    return 1.0 if len(cells) == 1 else stats.chisquare(*np.array(cells).T[::-1]).pvalue


def fit(loop, prompt, budget, count=20_000, end=None, **settings):
    """The p-value of the loop's answers, against the target's own distribution."""
    answers, _ = sample(loop, prompt, budget, count, end, **settings)
    return p_value(answers, enumerate_exactly(loop.target.next_logits, prompt, budget, end, **settings))
