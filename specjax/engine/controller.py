"""`gamma="auto"`: chooses each round's width, zero included, from running acceptance and a table of costs.

It never reads a clock, so a run repeats, and hosts choose alike.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int, Real

from specjax.core.protocols import Choice, Drafter, Effort
from specjax.core.state import Rows
from specjax.drafters.block.drafter import BlockDrafter
from specjax.drafters.model import BACKLOG_CHUNK
from specjax.drafters.wrapped import WrappedDrafter

WIDEST = 15
WIDEST_FROM_A_BLOCK = 63  # a wider tree takes no more passes of such a draft
MEMORY = 0.9  # what is left of a round's weight after the next
LONG_MEMORY = 0.99  # the same, in the means over all texts
PRIOR_ROUNDS = 4  # the most that those means weigh, against a new text's own rounds
EXPERIENCE_IN_WIDE = 0.5  # their lasting share in what the wide width is expected to add
PROBING = 0.007  # the share of time that trying a wider draft may waste
FOLLOWING = 0.015  # and that an idle draft may take to read the text, as it must before each try
HORIZON = 32  # rounds in which that reading has to pay for itself
USUAL_ANSWER, ANSWER_PER_PROMPT_TOKEN = 128, 1 / 8  # tokens in which reading a prompt has to
READING_INTENSITY = 3  # a draft's narrow weights leave the memory-bound range so many times sooner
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
    """Of each row, for the narrow width and then for what the wide one adds to it.

    The controller's experience is one more, with a single row for all the texts so far.
    """

    means: Float32[Array, "B 2 3"]  # drafts accepted, draft steps, and drafts verified
    uncertainty: Float32[Array, "B 2"]  # the share that assumptions still have in those means
    weight: Float32[Array, "B 2"]
    waited: Int[Array, "B 2"]  # rounds since it last ran

    def primed(self, experience: "Record | None") -> "Record":
        """What a row has not tried, it expects to go as in earlier texts."""
        if experience is None:
            return self
        is_untried = self.uncertainty == 1
        return self._replace(
            means=jnp.where(is_untried[..., None], experience.means, self.means),
            uncertainty=jnp.where(is_untried, experience.uncertainty, self.uncertainty),
            weight=self.weight * jnp.where(is_untried, experience.weight.clip(1, PRIOR_ROUNDS), 1),
        )

    def steadied(self, experience: "Record") -> "Record":
        """The wide width adds to few rounds, too few for a row's own ten to tell how often."""
        share = np.array([0, EXPERIENCE_IN_WIDE])
        return self._replace(
            means=self.means + share[:, None] * (experience.means - self.means),
            uncertainty=self.uncertainty + share * (experience.uncertainty - self.uncertainty),
        )

    def after(self, seen: Real[Array, "B 2 3"], rounds: Array, weight: Float32[Array, "B 2"]) -> "Record":
        """`seen` is the mean of so many `rounds`, and `weight` what is left of the earlier ones'."""
        share = rounds / jnp.maximum(weight + rounds, 1)
        means, waited = self.means + share[..., None] * (seen - self.means), (rounds == 0) * (self.waited + 1)
        return Record(means, self.uncertainty * (1 - share), weight + rounds, waited)


class _Outlook(NamedTuple):
    """Of a narrow and a wide round, with costs in plain steps."""

    tokens: Float32[Array, "2"]
    cost: Float32[Array, "2"]
    step: Float32[Array, "2"]
    node: Float32[Array, "2"]
    best_rate: Float32[Array, "2"]  # the speed-up if every draft were accepted
    reading: Float32[Array, ""]  # for the draft to read a token in every active row
    is_unsettled: Bool[Array, ""]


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
        shape = rows, 2
        means, ones = np.zeros((*shape, 3), np.float32), np.ones((2, *shape), np.float32)
        return Record._make([means, *ones, np.zeros(shape, np.int32)])

    def _outlook(
        self, costs: Costs, record: Record, active: Bool[Array, " B"], experience: Record | None
    ) -> _Outlook:
        record = record.primed(experience)
        if experience is not None:
            record = record.steadied(experience)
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
        rows = jnp.maximum(active.sum(), 1)
        accepted, steps, nodes = (jnp.where(active[:, None, None], means, 0).sum(0).cumsum(0)).T / rows
        # The costs are a full batch's. An idle row saves a plain step what a draft would add to it.
        live = rows / len(active)
        plain = jnp.maximum(1 - costs.node[0] * (1 - live), live)
        base, step, node = 1 + (costs.base - 1) / plain, costs.step / plain, costs.node * live / plain
        share_of_a_step = (READING_INTENSITY * rows / self.ridge).clip(1 / BACKLOG_CHUNK, 1)
        return _Outlook(
            tokens=1 + accepted,
            cost=base + step * steps + node * nodes,
            step=step,
            node=node,
            best_rate=(depth + 1) / (base + step + node * depth),
            reading=step[0] * share_of_a_step * (not self.block),
            # Rows pool their evidence, so more need less.
            is_unsettled=jnp.where(active, record.uncertainty[:, 0], 0).sum() / rows**2 > SETTLED,
        )

    def choose(
        self,
        costs: Costs,
        record: Record,
        active: Bool[Array, " B"],
        experience: Record | None = None,
        unread: Int[Array, " B"] | int = 0,
        left: Int[Array, " B"] | int = USUAL_ANSWER,
    ) -> Choice:
        outlook = self._outlook(costs, record, active, experience)
        # An idle draft must first read what it missed. A round's own tokens are in its base cost.
        missed = jnp.where(active, jnp.maximum(record.waited[:, 0], unread - self.widest - 1), 0)
        backlog = outlook.reading * missed.sum() / jnp.maximum(active.sum(), 1)
        rounds_left = jnp.where(active, left, 1).max() / outlook.tokens
        cost = outlook.cost + backlog / jnp.minimum(rounds_left, HORIZON)
        rates = jnp.append(1.0, outlook.tokens / cost)  # as speed-ups
        best = jnp.argmax(rates)

        # Wider rounds tell what narrower ones would have done, so only a wider one ever needs trying.
        wider = jnp.minimum(best, 1)
        waste = cost[wider] * (1 - rates[wider + 1] / rates[best])
        waited = jnp.where(active[:, None], record.waited, 0) if experience is None else experience.waited
        waited = waited[:, wider].max()
        is_due = (waited * PROBING >= waste) & ((best > 0) | (waited * FOLLOWING >= backlog))
        # At a text's start there is nothing to catch up on.
        is_opening = (best == 0) & (outlook.reading > FOLLOWING) & ~missed.any() & outlook.is_unsettled
        tries = (outlook.best_rate > 1.1 * rates[best]).any() & (is_due | is_opening)
        index = jnp.where(tries, wider + 1, best).clip(1 - self.may_rest)

        worth = jnp.stack([outlook.step, outlook.node])[:, jnp.maximum(index - 1, 0)] * rates[best]
        forced, trial = costs.trial
        index = jnp.where(trial == NO_TRIAL, index, forced)
        worth = jnp.stack([worth, jnp.array([jnp.inf, 0]), jnp.zeros(2), jnp.zeros(2)])[trial]
        return Choice(index, Effort(worth[0], worth[1], self.branches), (trial == NO_TRIAL) | (trial == FULL))

    def update(
        self,
        record: Record,
        experience: Record | None,
        width: int,
        accepted: Int[Array, "B W"],
        steps: Int[Array, ""],
        scored: Int[Array, " B"],
    ) -> tuple[Record, Record | None]:
        widths = np.array(self.widths(len(scored))[1:])
        within = (accepted[..., None] > 0) & (accepted[..., None] <= widths)
        counts = jnp.broadcast_arrays(
            within.sum(1), jnp.minimum(steps, widths), jnp.minimum(scored[:, None] - 1, widths)
        )
        seen, has_run = jnp.diff(jnp.stack(counts, -1), axis=1, prepend=0), jnp.asarray(widths <= width)
        # A width that has not run stays untried.
        record = jax.tree.map(
            lambda primed, old: jnp.where(has_run.reshape(2, *[1] * (old.ndim - 2)), primed, old),
            record.primed(experience),
            record,
        )
        record = record.after(seen, has_run, record.weight * MEMORY)
        if experience is None:
            return record, None
        rows = (scored > 0).sum()
        pooled = jnp.where(scored[:, None, None] > 0, seen, 0).sum(0, keepdims=True) / jnp.maximum(rows, 1)
        # It fades in plain rounds too, so that one good probe after a long rest counts.
        return record, experience.after(pooled, has_run * rows, experience.weight * LONG_MEMORY)

    def repaid(self, costs: Costs, experience: Record, rows: int) -> Float32[Array, ""]:
        """The tokens of a prompt that the draft can read in the time that it saves on one of the answer."""
        outlook = self._outlook(costs, self.init(rows), jnp.ones(rows, bool), experience)
        saving = 1 - (outlook.cost / outlook.tokens).min()
        has_to_try = (outlook.is_unsettled & (outlook.best_rate > 1.1).any()) | (not self.may_rest)
        return jnp.where(has_to_try, jnp.inf, saving / jnp.maximum(outlook.reading, 1e-9))


def is_worth_reading(repaid: Float32[Array, ""], rows: Rows) -> Bool[Array, ""]:
    """Should the draft read these prompts now? If not, it reads them when it first has to draft."""
    answer = jnp.minimum(rows.limit - rows.length, USUAL_ANSWER + rows.length * ANSWER_PER_PROMPT_TOKEN)
    return jnp.where(rows.active, repaid * answer - rows.length, 0).sum() >= 0
