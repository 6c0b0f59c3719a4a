"""What speculation gives if each draft is accepted at the rate alpha (Leviathan et al., 2023, section 3).

`cost` is a draft step over a target step. Arguments may be arrays.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

__all__ = ["operations", "speedup", "table", "tokens_per_round"]

LEVIATHAN_TABLE_1 = ((0.6, 2), (0.7, 3), (0.8, 2), (0.8, 5), (0.9, 2), (0.9, 10))


def tokens_per_round(alpha: ArrayLike, gamma: ArrayLike) -> np.ndarray:
    """(1 - alpha^(gamma + 1)) / (1 - alpha), which tends to gamma + 1."""
    alpha, terms = np.asarray(alpha, float), np.asarray(gamma) + 1
    with np.errstate(invalid="ignore"):
        return np.where(alpha == 1, terms, (1 - alpha**terms) / (1 - alpha))[()]


def speedup(alpha: ArrayLike, gamma: ArrayLike, cost: ArrayLike = 0.0) -> np.ndarray:
    """Over plain decoding, if verifying costs one target step."""
    return tokens_per_round(alpha, gamma) / (np.multiply(gamma, cost) + 1)


def operations(alpha: ArrayLike, gamma: ArrayLike, cost: ArrayLike = 0.0) -> np.ndarray:
    """Arithmetic for each token, over plain decoding's."""
    return (np.multiply(gamma, cost) + np.asarray(gamma) + 1) / tokens_per_round(alpha, gamma)


def table(points: ArrayLike = LEVIATHAN_TABLE_1, cost: float = 0.0) -> pd.DataFrame:
    """The formulas at pairs of alpha and gamma: by default, those of the paper's Table 1."""
    frame = pd.DataFrame(np.asarray(points), columns=["alpha", "gamma"]).astype({"gamma": int})
    return frame.assign(
        tokens_per_round=tokens_per_round(frame.alpha, frame.gamma),
        speedup=speedup(frame.alpha, frame.gamma, cost),
        operations=operations(frame.alpha, frame.gamma, cost),
    )
