"""`gamma="auto"`: chooses each round's width, zero included, from running acceptance and a table of costs.

It never reads a clock, so a run repeats, and hosts choose alike.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int, Real

from specjax.core.protocols import Choice, Context, Effort, Policy, Round
from specjax.drafters.model import BACKLOG_CHUNK

WIDEST = 15
WIDEST_FROM_A_BLOCK = 63  # a wider tree takes no more passes of such a draft
MEMORY = 0.9  # what is left of a round's weight after the next
LONG_MEMORY = 0.99  # the same, in the means over all texts
PRIOR_ROUNDS = 4  # the most that those means weigh, against a new text's own rounds
HISTORY_IN_WIDE = 0.5  # their lasting share in what the wide width is expected to add
PROBING = 0.007  # the share of time that trying a wider draft may waste
CATCHING_UP = 0.015  # and that an idle draft may take to catch up with the text, as it must before each try
HORIZON = 32  # rounds in which catching up has to break even
PREFILL_INTENSITY = 3  # a draft's narrow weights leave the memory-bound range so many times sooner
SETTLED = 0.1  # a costlier draft is given up only when assumptions have less than this share of the means
USUAL_ALPHA, USUAL_STEPS = 0.7, 4  # assumed of a text until it has been tried
# What `costs.py` has a round do: draft the least, draft the most, and also verify it.
NO_TRIAL, SHALLOW, DEEP, FULL = range(4)


class Costs(NamedTuple):
    """Of a narrow and a wide round, in plain steps: base + step x draft steps + node x drafts in a row."""

    base: Float32[np.ndarray, "2"]
    step: Float32[np.ndarray, "2"]
    node: Float32[np.ndarray, "2"]
    trial: Int[np.ndarray, "2"] = np.array([0, NO_TRIAL], np.int32)  # the index of a width, and its trial


TYPICAL = Costs(*np.array([[1, 1.05], [0.05, 0.05], [0.02, 0.02]], np.float32))  # of a small draft
TYPICAL_OF_A_BLOCK = Costs(*np.array([[1.15, 1.2], [0, 0], [0.02, 0.02]], np.float32))


class Acceptance(NamedTuple):
    """Running means for each row: of the narrow width, and then of what the wide one adds to it."""

    means: Float32[Array, "B 2 3"]  # drafts accepted, draft steps, and drafts verified
    uncertainty: Float32[Array, "B 2"]  # the share that assumptions still have in those means
    weight: Float32[Array, "B 2"]
    waited: Int[Array, "B 2"]  # rounds since it last ran

    def primed(self, history: "Acceptance | None") -> "Acceptance":
        """What a row has not tried, it expects to go as in earlier texts."""
        if history is None:
            return self
        is_untried = self.uncertainty == 1
        return self._replace(
            means=jnp.where(is_untried[..., None], history.means, self.means),
            uncertainty=jnp.where(is_untried, history.uncertainty, self.uncertainty),
            weight=self.weight * jnp.where(is_untried, history.weight.clip(1, PRIOR_ROUNDS), 1),
        )

    def steadied(self, history: "Acceptance") -> "Acceptance":
        """The wide width adds to few rounds, too few for a row's own ten to tell how often."""
        share = np.array([0, HISTORY_IN_WIDE])
        return self._replace(
            means=self.means + share[:, None] * (history.means - self.means),
            uncertainty=self.uncertainty + share * (history.uncertainty - self.uncertainty),
        )

    def benefit_of_the_doubt(self) -> Float32[Array, ""]:
        """Of a history: a standard error of the drafts accepted, less that which a full memory leaves.

        A draft at rest gives no evidence, so a few unlucky rounds must not be enough to put it there.
        """
        excess = jax.lax.rsqrt(jnp.maximum(self.weight[0, 0], 1)) - (1 - LONG_MEMORY) ** 0.5
        return jnp.sqrt(jnp.maximum(self.means[0, 0, 0], 0)) * jnp.maximum(excess, 0)

    def after(self, seen: Real[Array, "B 2 3"], rounds: Array, weight: Float32[Array, "B 2"]) -> "Acceptance":
        """`seen` is the mean of so many `rounds`, and `weight` what is left of the earlier ones'."""
        share = rounds / jnp.maximum(weight + rounds, 1)
        means, waited = self.means + share[..., None] * (seen - self.means), (rounds == 0) * (self.waited + 1)
        return Acceptance(means, self.uncertainty * (1 - share), weight + rounds, waited)


class Estimates(NamedTuple):
    """The controller's `params`."""

    costs: Costs  # typical ones, until the runner has measured this machine's
    history: Acceptance | None  # a single row, for all requests so far


class _Outlook(NamedTuple):
    """Of a narrow and a wide round, with costs in plain steps."""

    tokens: Float32[Array, "2"]
    cost: Float32[Array, "2"]
    step: Float32[Array, "2"]
    node: Float32[Array, "2"]
    best_rate: Float32[Array, "2"]  # the speed-up if every draft were accepted
    prefill: Float32[Array, ""]  # for the draft to prefill a token in every active row
    is_unsettled: Bool[Array, ""]


@dataclass(frozen=True)
class Controller(Policy):
    """The policy that `gamma="auto"` names."""

    ridge: int  # the tokens up to which a forward pass is bound by memory, for all replicas together
    branches: bool  # may drafts be trees?
    may_rest: bool = True  # choose width 0
    block: int = 0  # as `Drafter.block_size`. Its one pass is in a round's base cost
    # From one request for the next. Only if the verifier gives a seed the same text whatever is drafted.
    learns: bool = False  # type: ignore[assignment]

    @property
    def params(self) -> Estimates:  # type: ignore[override]
        return Estimates(TYPICAL_OF_A_BLOCK if self.block else TYPICAL, self.init(1) if self.learns else None)

    @property
    def max_gamma(self) -> int:  # type: ignore[override]
        return self.round_widths(1)[-1]

    @property
    def _widest(self) -> int:
        return WIDEST if not self.block else WIDEST_FROM_A_BLOCK if self.branches else max(self.block, 2)

    def round_widths(self, rows: int) -> tuple[int, ...]:
        wide = min(max(self.ridge // rows - 1, 2), self._widest)
        return 0, (wide + 1) // 3, wide

    def init(self, rows: int) -> Acceptance:
        shape = rows, 2
        means, ones = np.zeros((*shape, 3), np.float32), np.ones((2, *shape), np.float32)
        return Acceptance._make([means, *ones, np.zeros(shape, np.int32)])

    def _outlook(self, params: Estimates, record: Acceptance, active: Bool[Array, " B"]) -> _Outlook:
        costs, history = params
        record = record.primed(history)
        if history is not None:
            record = record.steadied(history)
        width = np.array(self.round_widths(len(active))[1:])
        depth = width.clip(0, self.block or None)
        of_chain = (USUAL_ALPHA - USUAL_ALPHA ** (depth + 1)) / (1 - USUAL_ALPHA)
        # A block's tree is assumed to go on gaining from its width, so that a text begins by trying that.
        usual = [
            np.log1p(width) if self.block and self.branches else of_chain,
            depth.clip(0, USUAL_STEPS),
            width,
        ]
        means = record.means + record.uncertainty[..., None] * np.diff(np.stack(usual, 1), axis=0, prepend=0)
        rows = jnp.maximum(active.sum(), 1)
        accepted, steps, nodes = (jnp.where(active[:, None, None], means, 0).sum(0).cumsum(0)).T / rows
        # The costs are a full batch's. An idle row saves a plain step what a draft would add to it.
        live = rows / len(active)
        plain = jnp.maximum(1 - costs.node[0] * (1 - live), live)
        base, step, node = 1 + (costs.base - 1) / plain, costs.step / plain, costs.node * live / plain
        share_of_a_step = (PREFILL_INTENSITY * rows / self.ridge).clip(1 / BACKLOG_CHUNK, 1)
        return _Outlook(
            tokens=1 + accepted + (0 if history is None else history.benefit_of_the_doubt()),
            cost=base + step * steps + node * nodes,
            step=step,
            node=node,
            best_rate=(depth + 1) / (base + step + node * depth),
            prefill=step[0] * share_of_a_step * (not self.block),
            # Rows pool their evidence, so more need less.
            is_unsettled=jnp.where(active, record.uncertainty[:, 0], 0).sum() / rows**2 > SETTLED,
        )

    def choose(self, params: Estimates, state: Acceptance, context: Context) -> Choice:
        (costs, history), active = params, context.active
        outlook = self._outlook(params, state, active)
        # An idle draft must first catch up. A round's own tokens are in its base cost.
        missed = jnp.where(
            active, jnp.maximum(state.waited[:, 0], jnp.asarray(context.unread) - self._widest - 1), 0
        )
        backlog = outlook.prefill * missed.sum() / jnp.maximum(active.sum(), 1)
        rounds_left = jnp.where(active, jnp.asarray(context.remaining), 1).max() / outlook.tokens
        cost = outlook.cost + backlog / jnp.minimum(rounds_left, HORIZON)
        rates = jnp.append(1.0, outlook.tokens / cost)  # as speed-ups
        best = jnp.argmax(rates)

        # Wider rounds tell what narrower ones would have done, so only a wider one ever needs trying.
        wider = jnp.minimum(best, 1)
        waste = cost[wider] * (1 - rates[wider + 1] / rates[best])
        waited = jnp.where(active[:, None], state.waited, 0) if history is None else history.waited
        waited = waited[:, wider].max()
        is_due = (waited * PROBING >= waste) & ((best > 0) | (waited * CATCHING_UP >= backlog))
        # At a text's start there is nothing to catch up on.
        is_opening = (best == 0) & (outlook.prefill > CATCHING_UP) & ~missed.any() & outlook.is_unsettled
        tries = (outlook.best_rate > 1.1 * rates[best]).any() & (is_due | is_opening)
        index = jnp.where(tries, wider + 1, best).clip(1 - self.may_rest)

        worth = jnp.stack([outlook.step, outlook.node])[:, jnp.maximum(index - 1, 0)] * rates[best]
        forced, trial = costs.trial
        index = jnp.where(trial == NO_TRIAL, index, forced)
        worth = jnp.stack([worth, jnp.array([jnp.inf, 0]), jnp.zeros(2), jnp.zeros(2)])[trial]
        return Choice(
            index, Effort(worth[0], worth[1], self.branches), None, (trial == NO_TRIAL) | (trial == FULL)
        )

    def _counts(self, record: Round) -> tuple[Int[Array, "B 2 3"], Bool[Array, "2"]]:
        """The round's part of `Acceptance.means`, and which widths it tells about."""
        widths, nodes = np.array(self.round_widths(len(record.scored))[1:]), record.path[:, 1:, None]
        counts = (
            ((nodes > 0) & (nodes <= widths)).sum(1),
            jnp.minimum(record.steps[:, None], widths),
            jnp.minimum(record.scored[:, None] - 1, widths),
        )
        return jnp.diff(jnp.stack(counts, -1), axis=1, prepend=0), jnp.asarray(widths < record.path.shape[1])

    def after_round(self, params: Estimates, state: Acceptance, record: Round) -> Acceptance:
        seen, has_run = self._counts(record)
        # A width that has not run stays untried.
        state = jax.tree.map(
            lambda primed, old: jnp.where(has_run.reshape(2, *[1] * (old.ndim - 2)), primed, old),
            state.primed(params.history),
            state,
        )
        return state.after(seen, has_run, state.weight * MEMORY)

    def learn(self, params: Estimates, record: Round) -> Estimates:
        (seen, has_run), history, is_live = self._counts(record), params.history, record.scored > 0
        assert history is not None
        pooled = jnp.where(is_live[:, None, None], seen, 0).sum(0, keepdims=True) / is_live.sum().clip(1)
        # It fades in plain rounds too, so that one good probe after a long rest counts.
        history = history.after(pooled, has_run * is_live.sum(), history.weight * LONG_MEMORY)
        return params._replace(history=history)

    def break_even(self, params: Estimates, rows: int) -> Float32[Array, ""] | None:
        if not self.learns or not self.may_rest:
            return None
        outlook = self._outlook(params, self.init(rows), jnp.ones(rows, bool))
        saving = 1 - (outlook.cost / outlook.tokens).min()
        has_to_try = outlook.is_unsettled & (outlook.best_rate > 1.1).any()
        return jnp.where(has_to_try, jnp.inf, saving / jnp.maximum(outlook.prefill, 1e-9))
