"""What the loop asks of a model, a drafter and a verifier, and what passes between them.

Shapes: B rows, S cache slots, W drafts a round, N = W + 1 nodes, V tokens in the target's vocabulary.
Node 0 is the last committed token, and node i is draft i - 1.
"""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int, Key

from specjax import sampling

Tree = Any  # arrays in any nesting that JAX can flatten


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


@struct.dataclass
class Draft:
    """Proposed tokens.

    `logq` is the very distribution that each was drawn from, or None if they were not drawn at random.
    A row's draft ends at its first False in `valid` (None: all are valid). Whether a drawn token is
    valid may depend on the tokens before it, but never on the token itself.
    """

    tokens: Int[Array, "B W"]
    valid: Bool[Array, "B W"] | None = None
    logq: Float[Array, "B W V"] | None = None


@struct.dataclass
class Verdict:
    """How many drafts each row keeps, and the target's own token that follows them."""

    accepted: Int[Array, " B"]
    token: Int[Array, " B"]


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
        logits = jnp.nan_to_num(logits[:, : self._vocabulary].astype(jnp.float32), posinf=1e30, neginf=-1e30)
        missing = self._seen.shape[1] - logits.shape[1]
        logits = jnp.pad(logits, ((0, 0), (0, missing)), constant_values=-jnp.inf)
        drafts = self.tokens[:, :0] if drafts is None else drafts
        recent = jnp.where(jnp.arange(drafts.shape[1]) < step, drafts, -1)
        logq = sampling.distribution(logits[:, None], self._settings, self._seen, recent[:, None])[:, 0]
        return sampling.draw(logq, self._keys[:, step]), logq


class Drafter(ABC):
    """Proposes tokens. Only `propose` is required. Every method is traced into a compiled program."""

    #: Weights. They reach the methods as an argument, so that they are not compiled in as constants.
    params: Tree = None
    #: Layers of the target whose inputs `read_features` gets. One past the last layer names its output.
    taps: tuple[int, ...] = ()

    def init(self, rows: int, capacity: int) -> Tree:
        """The state for rows that hold no text. Every array in it has one leading entry per row."""
        return None

    def prefill(self, params: Tree, state: Tree, chunk: Span) -> Tree:
        """Reads the next chunk of a prompt. The prompt's last token is in no chunk."""
        return state

    @abstractmethod
    def propose(self, params: Tree, state: Tree, context: Context, width: int) -> tuple[Draft, Tree]:
        """Drafts `width` tokens for each row."""

    def observe(self, params: Tree, state: Tree, committed: Span) -> Tree:
        """Sees what the round added to the text."""
        return state

    def read_features(self, params: Tree, state: Tree, span: Span, features: Float32[Array, "B N F"]) -> Tree:
        """Gets the target's `taps`, side by side, at each token that it has read and that stands.

        Those are a prompt's chunks, and after a round node 0 and the accepted drafts.
        """
        return state


class Verifier(ABC):
    """Decides how much of a draft stands, and what follows it."""

    #: If True, key i is the one that drew draft i, and depends only on the seed and the position.
    #: If False, the keys are independent of the draft's and of every other round's.
    shares_noise: bool = False

    @abstractmethod
    def verify(self, draft: Draft, logp: Float32[Array, "B N V"], keys: Key[Array, "B N"]) -> Verdict:
        """`logp[:, i]` is the target's distribution after i drafts. `valid` and `logq` are filled in."""


class Model(Protocol):
    """A causal language model with a cache that is addressed by position."""

    @property
    def params(self) -> Tree: ...

    @property
    def vocabulary(self) -> int:
        """How many token ids there are."""

    @property
    def logit_width(self) -> int:
        """V: the vocabulary, plus any padding that a mesh needs. Padding has no probability."""

    def init_cache(self, rows: int, capacity: int) -> Tree: ...

    def forward(
        self, params: Tree, cache: Tree, span: Span, taps: tuple[int, ...] = ()
    ) -> tuple[Float32[Array, "B N H"], Float32[Array, "B N F"] | None, Tree]:
        """The hidden states that `unembed` takes, the features at any `taps`, and the cache."""

    def unembed(
        self, params: Tree, hidden: Float32[Array, "B N H"], live: Bool[Array, "B N"]
    ) -> Float32[Array, "B N V"]: ...
