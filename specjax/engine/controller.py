"""`gamma="auto"`: chooses each round's width, zero included, from running acceptance and a table of costs.

It never reads a clock, so a run repeats, and hosts choose alike.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.protocols import Choice, Drafter, Effort
from specjax.drafters.block.drafter import BlockDrafter
from specjax.drafters.wrapped import WrappedDrafter

WIDEST = 15
WIDEST_FROM_A_BLOCK = 63  # a wider tree takes no more passes of such a draft
MEMORY = 0.9  # what is left of a round's weight after the next
PROBING = 0.007  # the share of time that trying a wider draft may waste
FOLLOWING = 0.02  # and that an idle draft may take to read the text, as it must before each try
HORIZON = 32  # rounds in which that reading has to pay for itself
SETTLED = 0.1  # a dearer draft is left only when assumptions have less than this share of the means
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


class Record(NamedTuple):
    """Of each row, for the narrow width and then for what the wide one adds to it."""

    means: Float32[Array, "B 2 3"]  # drafts accepted, draft steps, and drafts verified
    uncertainty: Float32[Array, "B 2"]  # the share that assumptions still have in those means
    weight: Float32[Array, "B 2"]
    waited: Int[Array, "B 2"]  # rounds since it last ran


@dataclass(frozen=True)
class Controller:
    """Implements `protocols.Policy`."""

    ridge: int  # the backend's, for all replicas together
    branches: bool
    widest: int = WIDEST
    may_rest: bool = True  # choose width 0
    # The drafts in a block, or 0. Its one pass is in a round's base cost, and it never falls behind the text.
    block: int = 0

    @classmethod
    def of(cls, drafter: Drafter, ridge: int, branches: bool) -> "Controller":
        while isinstance(drafter, WrappedDrafter):
            drafter = drafter.inner
        if not isinstance(drafter, BlockDrafter):
            return cls(ridge, branches)
        drafts = drafter.model.config.drafts
        return cls(ridge, branches, WIDEST_FROM_A_BLOCK if branches else max(drafts, 2), block=drafts)

    @property
    def params(self) -> Costs:
        """The engine puts measured costs in their place."""
        return TYPICAL_OF_A_BLOCK if self.block else TYPICAL

    def widths(self, rows: int) -> tuple[int, ...]:
        wide = min(max(self.ridge // rows - 1, 2), self.widest)
        return 0, (wide + 1) // 3, wide

    def init(self, rows: int) -> Record:
        ones = jnp.ones((rows, 2))
        return Record(jnp.zeros((rows, 2, 3)), ones, ones, jnp.zeros((rows, 2), jnp.int32))

    def choose(self, costs: Costs, record: Record, active: Bool[Array, " B"]) -> Choice:
        width = np.array(self.widths(len(active))[1:])
        depth = width.clip(0, self.block or None)
        of_chain = (USUAL_ALPHA - USUAL_ALPHA ** (depth + 1)) / (1 - USUAL_ALPHA)
        # A block's tree is assumed to go on gaining from its width, so that a text begins by trying that.
        usual = [
            np.log1p(width) if self.block and self.branches else of_chain,
            depth.clip(0, USUAL_STEPS),
            width,
        ]
        means = record.means + record.uncertainty[..., None] * np.diff(np.stack(usual, 1), axis=0, prepend=0)
        accepted, steps, nodes = (jnp.where(active[:, None, None], means, 0).sum(0).cumsum(0)).T
        rows = jnp.maximum(active.sum(), 1)
        # The costs are a full batch's. An idle row saves a plain step what a draft would add to it.
        live = rows / len(active)
        plain = jnp.maximum(1 - costs.node[0] * (1 - live), live)
        base, step, node = 1 + (costs.base - 1) / plain, costs.step / plain, costs.node * live / plain
        # An idle draft must first read what it missed, at its own share of a node's cost for each token.
        missed = jnp.where(active, record.waited[:, 0], 0).sum()
        reading = 0 if self.block else costs.step[0]
        cost = base + (step * steps + node * nodes + reading * node[0] * missed / HORIZON) / rows
        rates = jnp.append(1.0, (1 + accepted / rows) / cost)  # as speed-ups
        best = jnp.argmax(rates)

        # Wider rounds tell what narrower ones would have done, so only a wider one ever needs trying.
        wider = jnp.minimum(best, 1)
        waste = cost[wider] * (1 - rates[wider + 1] / rates[best])
        can_pay = (depth + 1) / (base + step + node * depth) > 1.1 * rates[best]
        can_follow = (best > 0) | (reading * costs.node[0] < FOLLOWING)
        is_due = jnp.where(active, record.waited[:, wider], 0).max() * PROBING >= waste
        # At a text's start there is nothing to catch up on. Rows pool their evidence, so more need less.
        is_opening = (missed == 0) & (
            jnp.where(active, record.uncertainty[:, 0], 0).sum() / rows**2 > SETTLED
        )
        tries = can_pay.any() & jnp.where(can_follow, is_due, is_opening)
        index = jnp.where(tries, wider + 1, best).clip(1 - self.may_rest)

        worth = jnp.stack([step, node])[:, jnp.maximum(index - 1, 0)] * rates[best]
        forced, trial = costs.trial
        index = jnp.where(trial == NO_TRIAL, index, forced)
        worth = jnp.stack([worth, jnp.array([jnp.inf, 0]), jnp.zeros(2), jnp.zeros(2)])[trial]
        return Choice(index, Effort(worth[0], worth[1], self.branches), (trial == NO_TRIAL) | (trial == FULL))

    def update(
        self,
        record: Record,
        width: int,
        accepted: Int[Array, "B W"],
        steps: Int[Array, ""],
        proposed: Int[Array, " B"],
    ) -> Record:
        widths = np.array(self.widths(len(proposed))[1:])
        within = (accepted[..., None] > 0) & (accepted[..., None] <= widths)
        counts = jnp.broadcast_arrays(
            within.sum(1), jnp.minimum(steps, widths), jnp.minimum(proposed[:, None], widths)
        )
        seen = jnp.diff(jnp.stack(counts, -1), axis=1, prepend=0)
        has_run = widths <= width
        weight = record.weight * MEMORY + has_run
        share = has_run / jnp.maximum(weight, 1)
        means = record.means + share[..., None] * (seen - record.means)
        return Record(
            means, record.uncertainty * (1 - share), weight, jnp.where(has_run, 0, record.waited + 1)
        )
