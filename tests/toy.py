"""Models that are tables, so that the distribution of whole sequences can be enumerated."""

import functools
from collections import Counter

import numpy as np
from scipy import special, stats

from specjax.study.simulation import TableModel, TableSampler

FALSE_ALARM = 1e-4  # a right implementation has a smaller p-value this often
CAUGHT = 1e-9  # a wrong one must have a smaller p-value than this


def random_table(seed, vocabulary=3):
    return TableModel(np.random.default_rng(seed).normal(size=(vocabulary,) * 3).astype("f"))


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


_sampler = functools.cache(TableSampler)


def sample(loop, *arguments, **options):
    return _sampler(loop)(*arguments, **options)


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
