"""Stages 3 and 4: what accepts drafts, and draws the token after them."""

from flax import struct
from jaxtyping import Array, Float32, Int, Key, Shaped

from specjax.core.protocols.context import Context
from specjax.core.protocols.drafter import Draft
from specjax.core.protocols.spans import Metrics, Part, PyTree
from specjax.utils.errors import SpecjaxError


@struct.dataclass
class Verdict:
    """How many drafts each row keeps, and the target's own token that follows them."""

    accepted: Int[Array, " B"]
    token: Int[Array, " B"]
    last: Int[Array, " B"] | None = None  # in a tree, the node that the token follows
    metrics: Metrics = struct.field(default_factory=dict)  # for the round's record


@struct.dataclass
class Scores:
    """What the target gave after each node."""

    logp: Float32[Array, "B N V"]  # under each row's processors and settings, so one-hot at temperature 0
    logits: Float32[Array, "B N V"]  # before any of them
    hidden: Shaped[Array, "B N H"]  # what the output layer read


class Verifier(Part):
    """Accepts or rejects drafts, and picks the next token. Define `verify` or `verify_in_context`."""

    #: If True, key i is the one that drew draft i, and depends only on the seed and the position.
    #: If False, the keys are independent of the draft's and of every other round's.
    shares_noise: bool = False
    #: Can it verify a draft that has `parents`? Key i is then for the nodes at depth i.
    takes_trees: bool = False

    def verify(self, draft: Draft, logp: Float32[Array, "B N V"], keys: Key[Array, "B N"]) -> Verdict:
        """`logp[:, i]` is the target's distribution after i drafts. `valid` and `logq` are filled in.

        Both are log-probabilities up to a constant, so take their softmax. Each position has a key.
        """
        raise SpecjaxError(f"{type(self).__name__} has no rule; define `verify` or `verify_in_context`")

    def init(self, rows: int, capacity: int) -> PyTree:
        """The state of empty rows, for `verify_in_context`. Every array in it leads with the rows."""
        return None

    def verify_in_context(
        self,
        params: PyTree,
        state: PyTree,
        context: Context,
        draft: Draft,
        scores: Scores,
        keys: Key[Array, "B N"],
    ) -> tuple[Verdict, PyTree]:
        """As `verify`, with all that the loop knows. Also gives the new state."""
        return self.verify(draft, scores.logp, keys), state
