"""The real loop on models that are tables: their distributions are known, and tokens are cheap."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from specjax.core.loop import Loop
from specjax.core.protocols import Model, Round, Span
from specjax.core.protocols.rounds import TRACE_ROUNDS
from specjax.core.state import Params, Rows, State
from specjax.core.trees import pick
from specjax.core.verifiers import VERIFIERS
from specjax.drafters.model import ModelDrafter
from specjax.engine.request import idle_rows
from specjax.study import theory
from specjax.utils.values import checked_number


class TableModel(Model):
    """Logits are `table[token before last, last token]`. The earlier one is read from the cache."""

    takes_trees = True

    def __init__(self, table: Float[Array | np.ndarray, "before last V"]) -> None:
        self.params = jnp.asarray(table)
        self.vocabulary = self.params.shape[-1]

    def forward(
        self, params: Array, cache: Array, span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Float[Array, "B N V"], Float[Array, "B N F"] | None, Array]:
        cache, parents = span.write(cache, span.tokens), span.positions - 1
        if span.branches:
            base, ancestor_mask = span.branches
            is_parent = ancestor_mask & (ancestor_mask.cumsum(-1) == ancestor_mask.sum(-1, keepdims=True) - 1)
            parents = base[:, None] + jnp.where(is_parent, jnp.arange(ancestor_mask.shape[2]), -1).max(-1)
        logits = params.at[pick(cache, parents), span.tokens].get(mode="clip")
        return logits, jnp.tile(logits, len(taps)) if taps else None, cache

    def commit(self, cache: Array, span: Span, path: Int[Array, "B N"], count: Array) -> Int[Array, "B S"]:
        tokens = pick(cache, span.start[:, None] + path)
        return Span(tokens, span.start, count).write(cache, tokens)

    def unembed(self, params: Array, hidden: Float[Array, "B N V"], live: Array) -> Float[Array, "B N V"]:
        return hidden

    def next_logits(self, text: Sequence[int]) -> Float[np.ndarray, " V"]:
        return np.asarray(self.params, np.float64)[tuple(np.minimum(text[-2:], len(self.params) - 1))]


def fixed_table(*probabilities: float) -> TableModel:
    """The same distribution after every text."""
    return TableModel(np.log(np.maximum([[probabilities]], 1e-300)).astype("f"))


class TableSampler:
    """Answers one prompt many times, a row for each. Unlike `core.sampler`, it shows a round's trace."""

    def __init__(self, loop: Loop) -> None:
        def start(params: Params, rows: Rows, chunk: Span) -> State:
            return loop.prefill(params, loop.init(rows), chunk)

        self.loop, self._start, self._run = loop, jax.jit(start), jax.jit(loop.run)

    def __call__(
        self,
        prompt: Sequence[int],
        budget: int,
        count: int = 20_000,
        end: int | None = None,
        capacity: int = 16,
        seed: int = 0,
        **settings: float,
    ) -> tuple[list[tuple[int, ...]], Round]:
        """The answers, and the trace's first round."""
        loop, size = self.loop, len(prompt)
        rows: Any = idle_rows(count, capacity, loop.target.logit_width)
        rows.tokens[:, :size], rows.length[:], rows.limit[:] = prompt, size, size + budget
        rows.active[:] = rows.seen[:, prompt] = True
        rows.seed[:] = np.random.default_rng(seed).integers(2**32, size=(count, 2))
        if end is not None:
            rows.is_end[:, end] = True
        for name, value in ({"temperature": 1.0} | settings).items():
            getattr(rows.settings, name)[:] = value

        params = loop.initial_params()
        state = self._start(params, rows, Span(rows.tokens[:, :size], rows.length * 0, rows.length - 1))
        first_round: Any = None
        while np.any(state.rows.active):
            state, trace, *_ = self._run(params, state, TRACE_ROUNDS)
            first_round = first_round or jax.tree.map(lambda field: np.asarray(field)[0], trace)
        texts = zip(state.rows.tokens.tolist(), state.rows.length.tolist(), strict=True)
        return [tuple(text[size:length]) for text, length in texts], first_round


def simulate(points: ArrayLike = theory.LEVIATHAN_TABLE_1, rounds: int = 20_000) -> pd.DataFrame:
    """`theory.table`, with the tokens per round that the loop measures under the token verifier."""
    frame, measured = theory.table(points), []
    rounds = checked_number("rounds", rounds, (True, 2, 10**6))
    for alpha, gamma in zip(frame.alpha, frame.gamma, strict=True):
        half = checked_number("alpha", alpha, (False, 0, 1)) / 2
        target, draft = fixed_table(1 - half, half), fixed_table(half, 1 - half)  # Σ min(p, q) = alpha
        loop = Loop(target, ModelDrafter(draft), VERIFIERS["token"], checked_number("gamma", gamma))
        counts = TableSampler(loop)([0, 0], gamma + 1, rounds, capacity=2 * gamma + 4)[1].count
        measured.append((counts.mean(), counts.std() / rounds**0.5))
    return frame.join(pd.DataFrame(measured, columns=["measured", "standard_error"]))
