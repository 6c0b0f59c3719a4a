"""Rates and their bootstrap intervals, which resample prompts, each with all its turns and seeds."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import stats

LEVEL, RESAMPLES = 0.95, 2000
LEAST_PROMPTS = 5  # with fewer, a bootstrap interval cannot keep its level
_BATCH_VALUES = 2**21  # resampled at once, so that memory grows only with the data


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan

    def __str__(self) -> str:
        if math.isnan(self.value):
            return ""
        return f"{self.value:.2f}" + ("" if math.isnan(self.low) else f" [{self.low:.2f}, {self.high:.2f}]")


def bootstrap(
    prompts: Float[np.ndarray, "P *fields"],
    statistic: Callable[[np.ndarray], np.ndarray],
    level: float = LEVEL,
) -> Estimate:
    """`statistic` takes samples stacked as [samples, P, *fields], and gives a number for each.

    Percentile intervals are too narrow for few prompts, so the level is raised as Student's t would raise it
    (Hesterberg's expanded percentile interval, 2015). A higher `level` stretches that interval by the same
    rule, as the resamples do not reach far enough into the tails.
    """
    count = len(prompts)
    if count < 2:
        return Estimate(float(statistic(prompts[None])[0]) if count else math.nan)
    usual, wanted = stats.t.ppf([0.5 + LEVEL / 2, 0.5 + level / 2], count - 1)
    expanded = stats.norm.cdf(usual * math.sqrt(count / (count - 1)))
    random, batch = np.random.default_rng(0), min(RESAMPLES, max(1, _BATCH_VALUES // prompts.size))
    draws = [
        statistic(prompts[random.integers(count, size=(batch, count))]) for _ in range(0, RESAMPLES, batch)
    ]
    value, ends = statistic(prompts[None])[0], np.quantile(np.concatenate(draws), [1 - expanded, expanded])
    return Estimate(float(value), *(value + (ends - value) * wanted / usual).tolist())


def rate(prompts: Float[np.ndarray, "P 2"]) -> Estimate:
    """Σa / Σb, for the columns a and b."""
    return bootstrap(prompts, lambda samples: np.divide(*samples.sum(1).T))


def ratio_of_rates(prompts: Float[np.ndarray, "P 4"], level: float = LEVEL) -> Estimate:
    """(Σa / Σb) / (Σc / Σd), for the columns a, b, c and d."""

    def statistic(samples: np.ndarray) -> np.ndarray:
        a, b, c, d = samples.sum(1).T
        return a / b / (c / d)

    return bootstrap(prompts, statistic, level)


def acceptance_by_position(proposed: ArrayLike, accepted: ArrayLike, positions: int) -> pd.DataFrame:
    """From the drafts that each round proposed and accepted.

    A round reached a position if it proposed a draft there, and accepted all before it.
    """
    position = np.arange(1, positions + 1)
    proposed, accepted = np.reshape(proposed, (-1, 1)), np.reshape(accepted, (-1, 1))
    reached = ((proposed >= position) & (accepted >= position - 1)).sum(0)
    passed = (accepted >= position).sum(0)
    counts = {"position": position, "rounds": len(accepted), "reached": reached, "accepted": passed}
    rates = {"conditional": passed / np.where(reached, reached, np.nan), "cumulative": passed / len(accepted)}
    return pd.DataFrame(counts | rates)
