"""Stage 1: what proposes tokens."""

from abc import ABC, abstractmethod

from flax import struct
from jaxtyping import Array, Bool, Float, Float32, Int

from specjax.core.protocols.context import Context
from specjax.core.protocols.spans import Metrics, Part, PyTree, Span

_MAKERS_OF_STATE = {"init", "prefill", "propose", "observe", "read_features"}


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
    steps: int | Int[Array, ""] = 1  # passes that drafting took, if their number varies
    metrics: Metrics = struct.field(default_factory=dict)  # for the round's record
    probs: Float[Array, "B W"] | None = None  # for a trace: under the drafter's raw logits, given the parent


class Drafter(Part, ABC):
    """Proposes tokens. Only `propose` is required. Every method is traced into a compiled program."""

    #: Layers of the target whose inputs `read_features` gets. One past the last layer names its output.
    taps: tuple[int, ...] = ()
    #: May `prefill` be skipped? Then `propose` catches up, and `state.read[B]` counts the tokens that it has.
    defers_prefill: bool = False
    #: If one forward pass gives a whole block of drafts, how many. "auto" then tries far wider trees.
    block_size: int = 0
    #: If True, the decoder keeps its finished answers, for `context.earlier_answers`.
    reads_history: bool = False

    def __init_subclass__(cls) -> None:
        if vars(cls).keys() & {"init", "prefill"} and "defers_prefill" not in vars(cls):
            cls.defers_prefill = False  # it may count on its own `prefill`, or have another state

    def init(self, rows: int, capacity: int) -> PyTree:
        """The state for rows that hold no text. Every array in it has one leading entry per row.

        When the capacity grows, the old state is copied to the start of each axis of a new one. It shrinks
        only if growing again would give the same arrays. Rows may move.
        """
        return None

    def prefill(self, params: PyTree, state: PyTree, chunk: Span) -> PyTree:
        """Reads the next chunk of a prompt. The prompt's last token is in no chunk."""
        return state

    @abstractmethod
    def propose(self, params: PyTree, state: PyTree, context: Context, width: int) -> tuple[Draft, PyTree]:
        """Drafts `width` tokens for each row."""

    def observe(self, params: PyTree, state: PyTree, committed: Span) -> PyTree:
        """Sees what the round added to the text, which may include tokens that a grammar forced."""
        return state

    def read_features(
        self, params: PyTree, state: PyTree, span: Span, features: Float32[Array, "B N F"]
    ) -> PyTree:
        """Gets the target's hidden states at `taps`, concatenated, for each token that stays in the text.

        It is called for each chunk of a prompt, and after each round for the root and the accepted drafts.
        """
        return state

    def cut_back(self, state: PyTree, length: Int[Array, " B"]) -> PyTree:
        """The state for each text's first `length` tokens. Define it, and prompts can reuse any prefix.

        A state that is addressed by position can be returned as it is.
        """
        return state

    def can_cut_back(self, read: int, keep: int) -> bool:
        """From `read` tokens to `keep`. A subclass that handles its state must say anew how."""
        is_stateless = type(self).init is Drafter.init
        for kind in type(self).__mro__:
            if "cut_back" in vars(kind):
                return kind is not Drafter or is_stateless
            if vars(kind).keys() & _MAKERS_OF_STATE:
                break
        return is_stateless

    def catch_up(self, params: PyTree, state: PyTree, context: Context) -> PyTree:
        """After `cut_back`, reads any tokens whose prefill it deferred, so that `prefill` can continue."""
        return state
