"""What the loop asks of a model, a drafter, a verifier and a policy, and what passes between them.

Shapes: B rows, S cache slots, W drafts a round, N = W + 1 nodes, V tokens in the target's vocabulary.
Node 0 is the last committed token, and node i is draft i - 1.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int, Key, Shaped

from specjax.core import sampling

PyTree = Any  # arrays in any nesting that JAX can flatten
# A tree's first slot, and which slots from there on lead to each node, its own included.
Branches = tuple[Int[Array, " B"], Bool[Array, "B N M"]]


@struct.dataclass(kw_only=True)
class LayerCache:
    """Each kind of layer has its own. `axes` names its arrays' leading axes, for sharding."""

    axes: tuple[str | None, ...] = struct.field(pytree_node=False, default=("rows",))


@struct.dataclass
class Span:
    """Consecutive tokens of each row: the first `count` are real, and the first sits at position `start`."""

    tokens: Int[Array, "B N"]
    start: Int[Array, " B"]
    count: Int[Array, " B"]

    @property
    def positions(self) -> Int[Array, "B N"]:
        return self.start[:, None] + jnp.arange(self.tokens.shape[1])

    @property
    def live(self) -> Bool[Array, "B N"]:
        return jnp.arange(self.tokens.shape[1]) < self.count[:, None]

    @property
    def branches(self) -> Branches | None:
        return None

    def write(
        self, table: Shaped[Array, "B S *F"], values: Shaped[Array, "B N *F"]
    ) -> Shaped[Array, "B S *F"]:
        """Puts the real tokens' values in their slots."""
        slots = jnp.where(self.live, self.start[:, None], table.shape[1]) + jnp.arange(self.tokens.shape[1])

        def write_row(row: Array, at: Array, new: Array) -> Array:
            return row.at[at].set(
                new.astype(row.dtype), mode="drop", unique_indices=True, indices_are_sorted=True
            )

        return jax.vmap(write_row)(table, slots, values)


@struct.dataclass
class TreeSpan(Span):
    """Nodes in the slots from `start`. Of the slots from `base`, each sees its ancestors' and its own."""

    base: Int[Array, " B"]
    ancestor_mask: Bool[Array, "B N M"]

    @property
    def positions(self) -> Int[Array, "B N"]:
        return self.base[:, None] + self.ancestor_mask.sum(-1) - 1

    @property
    def branches(self) -> Branches:
        return self.base, self.ancestor_mask


@struct.dataclass
class Draft:
    """Proposed tokens.

    `logq` is the very distribution that each was drawn from, or None if they were not drawn at random.
    A row's draft ends at its first False in `valid` (None: all are valid). Whether a drawn token is
    valid may depend on the tokens before it, but never on the token itself.

    In a tree, draft i follows node `parents[i]`, which is at most i. None is a chain.
    """

    tokens: Int[Array, "B W"]
    valid: Bool[Array, "B W"] | None = None
    logq: Float[Array, "B W V"] | None = None
    parents: Int[Array, "B W"] | None = None
    steps: Any = 1  # passes that drafting took, if their number varies


@struct.dataclass
class Verdict:
    """How many drafts each row keeps, and the target's own token that follows them."""

    accepted: Int[Array, " B"]
    token: Int[Array, " B"]
    last: Int[Array, " B"] | None = None  # in a tree, the node that the token follows


@struct.dataclass
class Effort:
    """How far drafting should go in this round. The bounds are in accepted tokens."""

    least_step: Float32[Array, ""]  # what one more pass of the drafter must be expected to gain
    least_node: Float32[Array, ""]  # a draft with a smaller chance is not worth verifying
    branches: bool = struct.field(pytree_node=False)  # may the draft be a tree?


@struct.dataclass
class Context:
    """What a drafter may know: the text so far is `tokens[row, :length[row]]`."""

    tokens: Int[Array, "B S"]
    length: Int[Array, " B"]
    active: Bool[Array, " B"]  # drafts for other rows are ignored
    _settings: sampling.Settings
    _seen: Bool[Array, "B V"]
    _keys: Key[Array, "B N"]
    _vocabulary: int = struct.field(pytree_node=False)  # V, less any padding
    effort: Effort | None = None  # None under a fixed gamma

    @property
    def logit_width(self) -> int:
        return self._seen.shape[1]

    def _usable(self, logits: Float[Array, "... any"]) -> Float32[Array, "... any"]:
        return jnp.nan_to_num(logits[..., : self._vocabulary].astype(jnp.float32), posinf=1e30, neginf=-1e30)

    def preferences(
        self, logits: Float32[Array, "B K any"], step: int | Int[Array, ""]
    ) -> Float32[Array, "B K any"]:
        """For a tree's drafts at depth `step` + 1: the logits, under each row's settings and with the noise
        that the target will draw with. If they were the target's, it would choose the highest."""
        is_sampled = self._settings.temperature > 0
        warm = replace(self._settings, temperature=jnp.where(is_sampled, self._settings.temperature, 1))

        def as_drawn(x: Array) -> Array:
            logq = sampling.distribution(x, warm, self._seen[:, : x.shape[2]], self.tokens[:, None, :0])
            noise = sampling.noise(self._keys[:, step], x.shape[2]) * is_sampled[:, None]
            return (logq + noise[:, None]) * warm.temperature[:, None, None]

        is_changed = is_sampled | (self._settings.repetition_penalty != 1)
        return jax.lax.cond(is_changed.any(), as_drawn, lambda x: x, logits[..., : self._vocabulary])

    def last(self, count: int) -> Int[Array, "B count"]:
        """Each row's last `count` tokens, with -1 before the start of the text."""
        positions = self.length[:, None] + jnp.arange(-count, 0)
        return jnp.where(positions >= 0, jnp.take_along_axis(self.tokens, positions, 1, mode="clip"), -1)

    def draw(
        self,
        logits: Float[Array, "B any"],
        step: int | Int[Array, ""],
        drafts: Int[Array, "B W"] | None = None,
    ) -> tuple[Int[Array, " B"], Float32[Array, "B V"]]:
        """Draws draft number `step` under each row's settings, and returns it with its `logq`.

        The logits may be narrower or wider than the target's. The repetition penalty also falls on
        `drafts[:, :step]`, if they are given.
        """
        logits = self._usable(logits)
        missing = self.logit_width - logits.shape[1]
        logits = jnp.pad(logits, ((0, 0), (0, missing)), constant_values=-jnp.inf)
        drafts = self.tokens[:, :0] if drafts is None else drafts
        recent = jnp.where(jnp.arange(drafts.shape[1]) < step, drafts, -1)
        logq = sampling.distribution(logits[:, None], self._settings, self._seen, recent[:, None])[:, 0]
        return sampling.draw(logq, self._keys[:, step]), logq


class Drafter(ABC):
    """Proposes tokens. Only `propose` is required. Every method is traced into a compiled program."""

    #: Weights. They reach the methods as an argument, so that they are not compiled in as constants.
    params: PyTree = None
    #: Layers of the target whose inputs `read_features` gets. One past the last layer names its output.
    taps: tuple[int, ...] = ()

    def init(self, rows: int, capacity: int) -> PyTree:
        """The state for rows that hold no text. Every array in it has one leading entry per row."""
        return None

    def prefill(self, params: PyTree, state: PyTree, chunk: Span) -> PyTree:
        """Reads the next chunk of a prompt. The prompt's last token is in no chunk."""
        return state

    @abstractmethod
    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        """Drafts `width` tokens for each row."""

    def observe(self, params: PyTree, state: PyTree, committed: Span) -> PyTree:
        """Sees what the round added to the text."""
        return state

    def read_features(
        self, params: PyTree, state: PyTree, span: Span, features: Float32[Array, "B N F"]
    ) -> PyTree:
        """Gets the target's `taps`, side by side, at each token that it has read and that stands.

        Those are a prompt's chunks, and after a round node 0 and the accepted drafts.
        """
        return state


class Verifier(ABC):
    """Decides how much of a draft stands, and what follows it."""

    #: If True, key i is the one that drew draft i, and depends only on the seed and the position.
    #: If False, the keys are independent of the draft's and of every other round's.
    shares_noise: bool = False
    #: Can it verify a draft that has `parents`? Key i is then for the nodes at depth i.
    takes_trees: bool = False

    @abstractmethod
    def verify(self, draft: Draft, logp: Float32[Array, "B N V"], keys: Key[Array, "B N"]) -> Verdict:
        """`logp[:, i]` is the target's distribution after i drafts. `valid` and `logq` are filled in."""


class Choice(NamedTuple):
    width_index: Int[Array, ""]  # the index of one of the policy's widths
    effort: Effort | None
    verified: Bool[Array, ""]  # False gives the target nothing to read, so that the rest can be timed alone


class Policy(Protocol):
    """Chooses each round's width. Its state leads with B."""

    @property
    def params(self) -> PyTree: ...

    def widths(self, rows: int) -> tuple[int, ...]: ...

    def init(self, rows: int) -> PyTree: ...

    def choose(self, params: PyTree, state: PyTree, active: Bool[Array, " B"], /) -> Choice: ...

    def update(
        self,
        state: PyTree,
        width: int,
        accepted: Int[Array, "B W"],
        steps: Array,
        proposed: Int[Array, " B"],
        /,
    ) -> PyTree:
        """`accepted` has the numbers of the accepted nodes, and then zeros."""


class Model(Protocol):
    """A causal language model with a cache that is addressed by position."""

    @property
    def params(self) -> PyTree: ...

    @property
    def vocabulary(self) -> int:
        """How many token ids there are."""

    @property
    def logit_width(self) -> int:
        """V: the vocabulary, plus any padding that a mesh needs. Padding has no probability."""

    def init_cache(self, rows: int, capacity: int) -> PyTree: ...

    def forward(
        self, params: PyTree, cache: PyTree, span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Float32[Array, "B N H"], Float32[Array, "B N F"] | None, PyTree]:
        """The hidden states that `unembed` takes, the features at any `taps`, and the cache."""

    def commit(self, cache: PyTree, span: Span, path: Int[Array, "B N"], count: Int[Array, " B"]) -> PyTree:
        """After `forward` on a chain or a tree, the cache as if only `path[:count]` had been read."""

    def reset(self, cache: PyTree) -> PyTree:
        """The cache of rows that begin a new text, in the memory of a used one."""

    def unembed(
        self, params: PyTree, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]: ...
