"""Acceptance at each position of a draft."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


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
