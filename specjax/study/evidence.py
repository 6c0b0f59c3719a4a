"""Were these tokens drawn from these distributions? Two tests, and the distributions to hold tokens to."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int
from scipy import stats

from specjax.core import sampling
from specjax.core.protocols import CausalModel, PyTree, Span
from specjax.core.protocols.model import read_chunk
from specjax.engine import hosts
from specjax.engine.engine import Engine
from specjax.engine.request import Request
from specjax.models.sharding import sharding

RAREST = -8.0  # log-probabilities are scored no lower, as one rare token must not decide the test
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


class Reader:
    """Scores a finished text with one model, in chunks, and with no draft, verifier or loop."""

    def __init__(self, engine: Engine, model: CausalModel) -> None:
        self._engine, self._model = engine, model
        everywhere = sharding(engine.mesh, ())  # so that every host can read the logits
        self._empty = jax.jit(model.init_cache, static_argnums=(0, 1), out_shardings=everywhere)
        self._read = jax.jit(self._forward, donate_argnums=1, out_shardings=everywhere)

    def _forward(self, params: PyTree, cache: PyTree, span: Span, wanted: Array) -> tuple[Array, PyTree]:
        hidden, _, cache = read_chunk(self._model, params, cache, span)
        return self._model.unembed(params, hidden, wanted)[0], cache

    def logits(
        self, prompt: list[int], answer: list[int]
    ) -> Iterator[tuple[Float32[np.ndarray, "N V"], Int[np.ndarray, " N"]]]:
        """Chunks of logits, and the index in the answer of the token that each predicts, or -1."""
        text = (prompt + answer)[:-1]
        hosts.wait_for_all()
        cache, start = self._empty(1, self._engine.capacity_for(len(text))), 0
        while start < len(text):
            span = self._engine.chunk(text, start)
            index = start + np.arange(span.tokens.shape[1]) + 1 - len(prompt)
            wanted = (index >= 0) & (index < len(answer))
            logits, cache = self._read(self._model.params, cache, span, wanted[None])
            if wanted.any():
                yield np.where(wanted[:, None], logits, 0), np.where(wanted, index, -1)
            start += len(index)

    def distributions(
        self, request: Request, answer: list[int]
    ) -> Iterator[tuple[Float32[Array, "N V"], Int[np.ndarray, " N"]]]:
        """The same after the request's filters, over the target's vocabulary."""
        width, text = self._engine.loop.target.vocabulary, request.prompt + answer
        first_seen = np.full(width, len(text))
        np.minimum.at(first_seen, text, np.arange(len(text)))
        for logits, index in self.logits(request.prompt, answer):
            logits = np.nan_to_num(logits[:, :width])
            logits = np.pad(logits, ((0, 0), (0, width - logits.shape[1])), constant_values=-np.inf)
            seen = first_seen < len(request.prompt) + index[:, None]
            yield filtered(logits, seen, **request.settings), index


@jax.jit
def filtered(logits: Float32[Any, "N V"], seen: Bool[Any, "N V"], **settings: float) -> Float32[Array, "N V"]:
    columns = sampling.Settings(**{name: jnp.full(len(logits), value) for name, value in settings.items()})
    return sampling.distribution(logits[:, None], columns, seen, jnp.zeros((len(logits), 1, 0), int))[:, 0]
