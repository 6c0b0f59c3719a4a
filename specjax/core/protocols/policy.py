"""What chooses how much to draft in each round."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from jaxtyping import Array, Bool, Int

from specjax.core.protocols.context import Context, Effort
from specjax.core.protocols.spans import Metrics, PyTree


class Policy(ABC):
    """Chooses each row's draft length before each round. Only `choose` is required. It is traced."""

    #: The longest draft. A choice is clipped to the range from 0 to this.
    max_gamma: int = 8
    #: Narrower rounds to compile as well. A round runs at the narrowest width that holds every row's draft.
    widths: tuple[int, ...] = ()
    #: Weights. They reach the methods as an argument.
    params: PyTree = None

    def init(self, rows: int) -> PyTree:
        """The state of rows that hold no text. Every array in it leads with the rows."""
        return None

    @abstractmethod
    def choose(self, params: PyTree, state: PyTree, context: Context) -> Int[Array, "*rows"] | int:
        """The length of each row's next draft, or one length for all."""

    def update(
        self, params: PyTree, state: PyTree, proposed: Int[Array, " B"], accepted: Int[Array, " B"]
    ) -> PyTree:
        """The state after a round in which so many drafts were verified, and so many accepted."""
        return state

    def metrics(self, state: PyTree) -> Metrics:
        """Numbers for the round's record, from the state after it."""
        return {}


class Choice(NamedTuple):
    width_index: Int[Array, ""] | int  # the index of one of the loop's widths
    effort: Effort | None
    verified: Bool[Array, ""] | bool  # False gives the target nothing to read, to time the rest alone
    max_drafts: Int[Array, " B"] | None = None


class BatchPolicy(Protocol):
    """Chooses a width and an effort for the whole batch, as gamma "auto" does.

    Its state leads with B. Its experience, if the loop keeps one, starts as the state of one row.
    """

    @property
    def params(self) -> PyTree: ...

    def widths(self, rows: int) -> tuple[int, ...]: ...

    def init(self, rows: int) -> PyTree: ...

    def choose(
        self,
        params: PyTree,
        state: PyTree,
        active: Bool[Array, " B"],
        experience: PyTree,
        unread: Int[Array, " B"] | int,
        left: Int[Array, " B"],
        /,
    ) -> Choice:
        """Of each text, the drafter has yet to read `unread` tokens, and at most `left` are to come."""

    def update(
        self,
        state: PyTree,
        experience: PyTree,
        width: int,
        accepted: Int[Array, "B W"],
        steps: Array,
        scored: Int[Array, " B"],
        /,
    ) -> tuple[PyTree, PyTree]:
        """`accepted` has the numbers of the accepted nodes, and then zeros."""
