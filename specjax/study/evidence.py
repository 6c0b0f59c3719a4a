"""Were these tokens drawn from these distributions? Two tests, and the distributions to hold tokens to."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int
from scipy import stats

from specjax.core import sampling
from specjax.core.protocols import Model
from specjax.engine import hosts
from specjax.engine.reader import Chunk, Reader
from specjax.engine.request import Request
from specjax.engine.runner import ModelRunner

RAREST = -8.0  # log-probabilities are scored no lower, as one rare token must not decide the test
UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
RIDGE = 0.25  # the variance of one coin: scores that barely varied cannot raise an alarm


class Evidence(NamedTuple):
    """How far K scores of the drawn tokens fell from their means. Evidence adds up over tokens.

    Each score depends only on the text before its token, so under the hypothesis the sum is a martingale,
    whose covariance is the sum of the tokens' own.
    """

    tokens: Any
    impossible: Any  # tokens with no probability at all
    deviation: Any  # [K]
    covariance: Any  # [K, K]

    def p_value(self) -> float:
        """Of the sum's squared length in its own metric, which tends to a chi-squared variable."""
        inverse = np.linalg.inv(self.covariance + RIDGE * np.eye(len(self.deviation)))
        freedom = np.trace(inverse @ self.covariance)
        return float(stats.chi2.sf(self.deviation @ inverse @ self.deviation, max(freedom, 1)))


def total(parts: Sequence[Evidence]) -> Evidence:
    return Evidence(*(np.sum(field, 0, np.float64) for field in zip(*parts, strict=True)))


@jax.jit
def weigh(
    logp: Float32[Array, "*B N V"],
    tokens: Int[Array, "*B N"],
    counted: Bool[Array, "*B N"],
    logq: Float32[Array, "*B N V"] | None = None,
) -> Evidence:
    """Two scores see output that is too tame or too wild. Two more see it lean to the draft's `logq`."""
    p = jax.nn.softmax(logp)
    scores = [p, jnp.maximum(jax.nn.log_softmax(logp), RAREST) / RAREST]
    if logq is not None:
        q = jax.nn.softmax(logq)
        scores += [jnp.where(q < p, q / p, 1), (q > p).astype(p.dtype)]
    stacked = jnp.stack(scores, -2)
    centred = (stacked - (stacked * p[..., None, :]).sum(-1, keepdims=True)) * counted[..., None, None]
    covariance = jnp.einsum("...nkv,...nlv,...nv->...kl", centred, centred, p, precision="highest")
    impossible = counted & (sampling.value_at(logp, tokens) == -jnp.inf)
    deviation = sampling.value_at(centred, tokens[..., None]).sum(-2)
    return Evidence(counted.sum(-1), impossible.sum(-1), deviation, covariance)


def transition_p_value(counts: Int[np.ndarray, "C V"], p: Float[np.ndarray, "C V"]) -> float:
    """Pearson's test of what followed each of C contexts. An impossible token fails it outright."""
    if counts[p == 0].any():
        return 0.0
    expected = counts.sum(1, keepdims=True) * p
    used = np.where(p > 0, expected, np.inf).min(1, keepdims=True) >= 5
    cells = used & (p > 0)
    statistic = ((counts - expected)[cells] ** 2 / expected[cells]).sum()
    return float(stats.chi2.sf(statistic, cells.sum() - used.sum()))


def _logits(chunk: Chunk) -> Float32[Array, "N V"]:
    return chunk.unembed()[0]


def distributions(
    runner: ModelRunner, request: Request, answer: list[int], draft: Model | None = None
) -> Iterator[tuple[Float32[Array, "N V"], Int[np.ndarray, " N"]]]:
    """The target's or the `draft` model's, under the request's filters, with no verifier or loop.

    Each chunk comes with the index in the answer of the token that each of its rows predicts, or -1.
    """
    width, text = runner.loop.target.vocabulary, request.prompt + answer
    first_seen = np.full(width, len(text))
    np.minimum.at(first_seen, text, np.arange(len(text)))
    hosts.wait_for_all()
    for logits, index in Reader(runner, _logits, draft=draft)(text[:-1], answer):
        logits = np.nan_to_num(np.where(index[:, None] >= 0, logits[:, :width], 0))
        logits = np.pad(logits, ((0, 0), (0, width - logits.shape[1])), constant_values=-np.inf)
        seen = first_seen < len(request.prompt) + index[:, None]
        yield filtered(logits, seen, **request.params.filters), index


@jax.jit
def filtered(logits: Float32[Any, "N V"], seen: Bool[Any, "N V"], **settings: float) -> Float32[Array, "N V"]:
    columns = sampling.SamplingArrays(
        **{name: jnp.full(len(logits), value) for name, value in settings.items()}
    )
    return sampling.distribution(logits[:, None], columns, seen, jnp.zeros((len(logits), 1, 0), int))[:, 0]
