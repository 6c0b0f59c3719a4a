"""What chooses how much to draft in each round."""

from abc import ABC, abstractmethod

from flax import struct
from jaxtyping import Array, Bool, Float32, Int

from specjax.core.protocols.context import Context, Effort
from specjax.core.protocols.rounds import Round
from specjax.core.protocols.spans import Metrics, Part, PyTree


@struct.dataclass
class Choice:
    """A policy's choice for the whole batch."""

    width_index: Int[Array, ""] | int = 0  # into its `round_widths`
    effort: Effort | None = None  # lets the drafter decide how far to go, and draft a tree
    max_drafts: Int[Array, " B"] | None = None
    _verified: Bool[Array, ""] | bool = True  # False times the drafter alone, and spoils the text


class Policy(Part, ABC):
    """Chooses each row's draft length before each round. Only `choose` is required. It is traced."""

    #: The longest draft. A choice is clipped to the range from 0 to this.
    max_gamma: int = 8
    #: Narrower rounds to compile as well. A round runs at the narrowest width that holds every row's draft.
    widths: tuple[int, ...] = ()

    @property
    def learns(self) -> bool:
        return type(self).learn is not Policy.learn

    def round_widths(self, rows: int) -> tuple[int, ...]:
        """The widths that are compiled for a batch of so many rows, in rising order."""
        return tuple(sorted({0, *map(int, self.widths), int(self.max_gamma)}))

    def init(self, rows: int) -> PyTree:
        """The state of rows that hold no text. Every array in it leads with the rows."""
        return None

    @abstractmethod
    def choose(self, params: PyTree, state: PyTree, context: Context) -> Int[Array, "*rows"] | int | Choice:
        """The length of each row's next draft, one length for all, or a `Choice`."""

    def update(
        self, params: PyTree, state: PyTree, proposed: Int[Array, " B"], accepted: Int[Array, " B"]
    ) -> PyTree:
        """The state after a round in which so many drafts were verified, and so many accepted."""
        return state

    def after_round(self, params: PyTree, state: PyTree, record: Round) -> PyTree:
        """As `update`, from the round's whole record."""
        return self.update(params, state, record.proposed, record.accepted)

    def learn(self, params: PyTree, record: Round) -> PyTree:
        """Its `params` after a round. Unlike a row's state, they last from one request to the next."""
        return params

    def break_even(self, params: PyTree, rows: int) -> Float32[Array, ""] | None:
        """The prompt tokens that the drafter can prefill in the time that it saves on one output token.

        A drafter that `defers_prefill` skips the prefill of longer prompts until it has to draft. With None,
        it prefills every prompt.
        """
        return None

    def metrics(self, state: PyTree) -> Metrics:
        """Numbers for the round's record, from the state after it."""
        return {}
